"""Would more steps or more data help? It is read off the curves, by rules of thumb."""

from statistics import fmean

from draftsmith.report.history import History

MIN_VALIDATIONS = 3  # after step 0
LATE_SHARE = 1 / 3  # of the steps, over which the trend is taken
MIN_CHANGE = 0.02  # of the loss or of the accepted draft tokens: less may be noise
MAX_GAP = 1.2  # of the validation loss over the training loss


def outlook(history: History) -> tuple[str, str]:
    """The answer, and what in the curves gives it."""
    losses, lengths = (
        [point for point in history.validation[name].points if point[0]]
        for name in ("loss", "acceptance_length")
    )
    trained = history.training["loss"].points
    if min(len(losses), len(lengths), len(trained)) < MIN_VALIDATIONS:
        return (
            "It is too early to say.",
            f"That takes {MIN_VALIDATIONS} validations on held-out chats after step 0.",
        )
    (last_step, loss), (low_step, low) = losses[-1], min(losses, key=lambda point: point[1])

    def training_loss(step: float) -> float:
        nearest = sorted(trained, key=lambda point: abs(point[0] - step))[: max(len(trained) // 10, 1)]
        return fmean(value for _, value in nearest)

    seen = training_loss(last_step)
    if loss > (1 + MIN_CHANGE) * low:
        rise = f"The validation loss rose from {low:.3g} at step {low_step:,.0f} to {loss:.3g}"
        if seen < training_loss(low_step):
            return "More data would help, and more steps would not.", f"{rise}, while the training loss fell."
        return "Neither would help until train.lr is lower.", f"{rise}, and the training loss did not fall."

    then_step, then = min(lengths[:-1], key=lambda point: abs(point[0] - (1 - LATE_SHARE) * last_step))
    now = lengths[-1][1]
    is_rising = now - then > MIN_CHANGE * (then - 1)
    trend = f"Since step {then_step:,.0f}, the validated acceptance length went from {then:.2f} to {now:.2f}"
    gap = f"{trend}. The loss is {loss:.3g} on held-out chats and {seen:.3g} on trained ones."
    if loss > MAX_GAP * seen:
        return f"More data would help, and more steps would {'help less' if is_rising else 'not'}.", gap
    if is_rising:
        return "More steps would help, and so would more data.", gap
    return (
        "The curves have levelled off, so more steps would add little. Try more data or a larger draft.",
        gap,
    )
