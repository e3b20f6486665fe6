"""The slow twin: each algorithm from its definition, on one document, with all rows, dense masks and
autograd. It reads only a config and a dictionary of float64 tensors."""

import torch
import torch.nn.functional as F


class Twin:
    def __init__(self, config, weights, teacher):
        self.c, self.w = config, weights
        self.is_qwen_mtp = getattr(config, "model_type", "").startswith("qwen")
        self.embedding = weights.get("embed_tokens.weight", teacher.embedding).double()
        self.target_head = teacher.head.double()
        self.kept = torch.arange(config.draft_vocab_size) + weights.get("d2t", 0)

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def rms(self, name, x):
        return (
            (self.w[f"{name}.weight"] + self.is_qwen_mtp)
            * x
            / (x.pow(2).mean(-1, keepdim=True) + self.c.norm_eps).sqrt()
        )

    def mlp(self, name, x):
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", F.silu(gate) * up)

    def heads(self, name, kind, x, positions):
        y = self.linear(f"{name}.{kind}_proj", x).view(len(x), -1, self.c.head_dim)
        if kind == "q" and self.is_qwen_mtp:
            y = y[:, ::2]
        if kind == "v":
            return y
        if self.c.qk_norm:
            y = self.rms(f"{name}.{kind}_norm", y)
        half = int(self.c.head_dim * self.c.rope.get("partial_rotary_factor", 1)) // 2
        angles = positions[:, None, None] * self.c.rope["rope_theta"] ** (-torch.arange(half).double() / half)
        turned = torch.complex(y[..., :half], y[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, y[..., 2 * half :]], -1)

    def attention(self, name, x, positions, sources, source_positions, visible):
        repeat = self.c.heads // self.c.kv_heads
        q = self.heads(name, "q", x, positions)
        k, v = (
            self.heads(name, kind, sources, source_positions).repeat_interleave(repeat, 1) for kind in "kv"
        )
        scores = torch.einsum("qhd,khd->hqk", q, k) / self.c.head_dim**0.5
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        attended = torch.einsum("hqk,khd->qhd", shares, v)
        if self.is_qwen_mtp:
            attended = (
                attended * self.linear(f"{name}.q_proj", x).view(len(x), -1, q.shape[2])[:, 1::2].sigmoid()
            )
        return self.linear(f"{name}.o_proj", attended.flatten(1))

    def mixture(self, name, x):
        """Every expert on every row, with a share of zero where it is not chosen."""
        r, logits = self.c.routing, self.linear(f"{name}.gate", x)
        scores = logits.softmax(-1) if self.is_qwen_mtp else logits.sigmoid()
        ranking = (scores.detach() + self.w.get(f"{name}.gate.e_score_correction_bias", 0)).view(
            len(x), r.groups, -1
        )
        merit = ranking.sort().values[..., -2:].sum(-1)
        is_kept = merit >= merit.sort().values[:, -r.kept_groups, None]
        ranking = ranking.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
        shares = scores * (ranking >= ranking.sort().values[:, -r.chosen, None])
        shares = r.scale * shares / (shares.sum(1, keepdim=True) if r.renormalise else 1)
        gate, up, down = (self.w[f"{name}.experts.{part}_proj.weight"] for part in ("gate", "up", "down"))
        routed = torch.einsum("re,erh->rh", shares, (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT)
        shared_gate = self.linear(f"{name}.shared_expert_gate", x).sigmoid() if self.is_qwen_mtp else 1
        return routed + shared_gate * self.mlp(f"{name}.shared_expert", x)

    def mtp_states(self, tokens, h):
        """[row, step, width]. Row i is the round at anchor i + 1."""
        rows, outputs, inputs = torch.arange(len(tokens)), [], []
        for step in range(self.c.depth):
            embedded = self.embedding[tokens[(rows + step + 1).clamp(max=len(tokens) - 1)]]
            if not self.is_qwen_mtp:
                embedded = embedded * (rows + step > 0)[:, None]
            both = [self.rms("pre_fc_norm_embedding", embedded), self.rms("pre_fc_norm_hidden", h)]
            h = self.linear("fc", torch.cat(both, -1))
            inputs.append(self.rms("layers.0.input_layernorm", h))
            key_positions = torch.cat([rows + k for k in range(step + 1)])
            visible = torch.cat([rows[:, None] >= rows] + [rows[:, None] == rows] * step, 1)
            h = h + self.attention(
                "layers.0.self_attn", inputs[-1], rows + step, torch.cat(inputs), key_positions, visible
            )
            mlp = self.mixture if self.c.routing else self.mlp
            h = self.rms("norm", h + mlp("layers.0.mlp", self.rms("layers.0.post_attention_layernorm", h)))
            outputs.append(h)
        return torch.stack(outputs, 1)

    def eagle3_states(self, tokens, aux):
        """[row, step, width]. Row i is the round at anchor i + 1."""
        c, rows = self.c, torch.arange(len(tokens))
        if c.norm_before_fc:
            aux = self.rms("input_norm", aux)
        if c.fc_norm:
            parts = aux.split(c.target_hidden_size, -1)
            aux = torch.cat([self.rms(f"fc_norm.{n}", part) for n, part in enumerate(parts)], -1)
        h, outputs, inputs = self.linear("fc", aux), [], [[] for _ in c.windows]
        for step in range(c.depth):
            embedded = self.embedding[tokens[(rows + step + 1).clamp(max=len(tokens) - 1)]]
            key_positions = torch.cat([rows + k for k in range(step + 1)])
            visible = torch.cat([rows[:, None] >= rows] + [rows[:, None] == rows] * step, 1)
            for n, window in enumerate(c.windows):
                name = f"layers.{n}"
                if n == 0:
                    normed = self.rms(f"{name}.hidden_norm", h)
                    u = torch.cat([self.rms(f"{name}.input_layernorm", embedded), normed], -1)
                    h = normed if c.norm_before_residual else h
                else:
                    u = self.rms(f"{name}.input_layernorm", h)
                inputs[n].append(u)
                seen = visible & ((rows + step)[:, None] - key_positions < (window or 10**9))
                h = h + self.attention(
                    f"{name}.self_attn", u, rows + step, torch.cat(inputs[n]), key_positions, seen
                )
                h = h + self.mlp(f"{name}.mlp", self.rms(f"{name}.post_attention_layernorm", h))
            outputs.append(self.rms("norm", h))
            h = outputs[-1] if c.norm_output else h
        return torch.stack(outputs, 1)

    def convolved(self, name, x, sublayer):
        if self.c.algorithm != "dflash2":
            return sublayer(x)
        offsets = self.linear(f"{name}.kernel_projection", x).view(len(x), 2, self.c.conv_kernel_size, -1)
        kernels = self.w[f"{name}.base_kernel"] + offsets.repeat_interleave(self.c.conv_group_size, -1)

        def convolve(y, side):
            taps = [range(min(j + 1, self.c.conv_kernel_size)) for j in range(len(y))]
            return torch.stack([sum(kernels[j, side, t] * y[j - t] for t in taps[j]) for j in range(len(y))])

        return convolve(sublayer(convolve(x, 0)), 1)

    def block_states(self, tokens, aux, anchor):
        c = self.c
        slots = c.depth if c.sample_from_anchor else c.depth + 1
        context = self.rms("hidden_norm", self.linear("fc", aux[:anchor]))
        y = self.embedding[torch.tensor([tokens[anchor]] + [c.mask_token_id] * (slots - 1))]
        positions, key_positions = anchor + torch.arange(slots), torch.arange(anchor + slots)
        for n, window in enumerate(c.windows):
            name, distance = f"layers.{n}", positions[:, None] - key_positions
            visible = distance < (window or 10**9)
            if c.causal or (c.causal is None and window):
                visible &= distance >= 0

            def attention(u, name=name, visible=visible):
                return self.attention(
                    f"{name}.self_attn", u, positions, torch.cat([context, u]), key_positions, visible
                )

            y = y + self.convolved(
                f"{name}.attention_conv", self.rms(f"{name}.input_layernorm", y), attention
            )
            normed = self.rms(f"{name}.post_attention_layernorm", y)
            y = y + self.convolved(
                f"{name}.mlp_conv", normed, lambda u, name=name: self.mlp(f"{name}.mlp", u)
            )
        return self.rms("norm", y if c.sample_from_anchor else y[1:])

    def logits(self, states, previous):
        logits = states @ self.w.get("lm_head.weight", self.target_head).T
        if self.c.algorithm != "dspark":
            return logits
        memory, biases = torch.zeros(self.c.markov_rank).double(), []
        for h, e in zip(states, self.w["markov_head.markov_w1.weight"][previous], strict=True):
            if self.c.markov_head_type == "gated":
                e = self.linear("markov_head.gate_proj", torch.cat([h, e])).sigmoid() * e
            if self.c.markov_head_type == "rnn":
                g, fresh, out = self.linear("markov_head.joint_proj", torch.cat([memory, e, h])).chunk(3)
                memory, e = g.sigmoid() * memory + (1 - g.sigmoid()) * fresh.tanh(), out.tanh()
            biases.append(self.linear("markov_head.markov_w2", e))
        return logits + torch.stack(biases)

    def rounds(self, tokens, mask, aux):
        """For each anchor: the states and logits of the drafts that lie inside its answer."""
        unroll = {"eagle3": self.eagle3_states, "mtp": self.mtp_states}.get(self.c.algorithm)
        all_rows = unroll(tokens, aux) if unroll else None
        for anchor in range(1, len(tokens) - 1):
            count = 0
            while (
                mask[anchor]
                and count < self.c.depth
                and anchor + count + 1 < len(tokens)
                and mask[anchor + count + 1]
            ):
                count += 1
            if count:
                states = (
                    self.block_states(tokens, aux, anchor) if all_rows is None else all_rows[anchor - 1]
                )[:count]
                yield anchor, states, self.logits(states, tokens[anchor : anchor + count])

    def extra_loss(self, state, previous, logits, label, overlap):
        if self.c.algorithm == "dspark" and self.c.confidence_head:
            markov = [self.w["markov_head.markov_w1.weight"][previous]] * self.c.confidence_with_markov
            confidence = self.linear("confidence_head.proj", torch.cat([state, *markov]))[0].sigmoid()
            return -overlap * confidence.log() - (1 - overlap) * (1 - confidence).log()
        if self.c.algorithm == "dflash2":
            unary, candidates = logits.detach().topk(self.c.selector_top_k)
            query = self.w["candidate_selector.predecessor_codebook"][previous]
            query = query * self.linear("candidate_selector.hidden_projection", state)
            scores = unary + self.w["candidate_selector.successor_codebook"][candidates] @ query
            return -scores.log_softmax(0)[candidates == label].sum()
        return 0

    def loss(self, tokens, mask, aux, final, objective):
        """The weighted sum, and the sum of the weights."""
        total = weight = 0
        for anchor, states, logits in self.rounds(tokens, mask, aux):
            labels = tokens[anchor + 1 : anchor + 1 + len(logits)]
            weights = [objective.decay**j for j in range(len(logits))]
            if objective.dpace_floor is not None:
                right = (logits.detach().softmax(-1) * (self.kept == labels[:, None])).sum(-1)
                survival = ((1 - objective.dpace_floor) * right + objective.dpace_floor).cumprod(0)
                weights = [survival[j:].sum() for j in range(len(logits))]
            for j, label in enumerate(labels):
                q, p = logits[j].softmax(0), (self.target_head @ final[anchor + j]).softmax(0)
                whole_q = torch.zeros_like(p).index_add(0, self.kept, q)
                overlap, kept_p = torch.minimum(whole_q, p).sum(), p[self.kept] / p[self.kept].sum()
                kl, share = (kept_p * (kept_p / q).log()).sum(), (-3 * overlap.detach()).exp()
                terms = {
                    "ce": -q[self.kept == label].log().sum(),
                    "kl": kl,
                    "tv": (whole_q - p).abs().sum() / 2,
                    "l1": (whole_q - p).abs().sum(),
                    "lk_log": -overlap.log(),
                    "lk_hybrid": share * kl + (1 - share) * (1 - overlap),
                }
                loss = sum(factor * terms[name] for name, factor in objective.terms.items())
                extra = self.extra_loss(states[j], tokens[anchor + j], logits[j], label, overlap.detach())
                total = total + weights[j] * (loss + objective.extra_weight * extra)
                weight = weight + weights[j]
        return total, weight
