import pytest

from draftsmith.redaction import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--hf-token abc --seed 1", "--hf-token *** --seed 1"),
        ("--api-key=abc --seed 1", "--api-key=*** --seed 1"),
        ("--api-key one two --seed 1", "--api-key *** --seed 1"),
        ("--admin-api-key 'a b'", "--admin-api-key ***"),
        (
            "env HF_TOKEN=abc AWS_SECRET_ACCESS_KEY=abc python",
            "env HF_TOKEN=*** AWS_SECRET_ACCESS_KEY=*** python",
        ),
        ("""--extra '{"secret_key": "abc", "n": 1}'""", """--extra '{"secret_key": ***, "n": 1}'"""),
        ("args: {'api_key': ['abc'], 'port': 1}", "args: {'api_key': ***, 'port': 1}"),
        ("http://me:p@ss@127.0.0.1:8000/v1", "http://***@127.0.0.1:8000/v1"),
        ("http://127.0.0.1/v1?api_key=abc&n=1", "http://127.0.0.1/v1?api_key=***&n=1"),
        ("http://127.0.0.1/v1?n=1&key=abc&sig=d%3D", "http://127.0.0.1/v1?n=1&key=***&sig=***"),
        ("--loader-config.token abc --seed 1", "--loader-config.token *** --seed 1"),
        ("--loader-config.s3.secret_key=abc", "--loader-config.s3.secret_key=***"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        ("--other hf_" + "a1B" * 12, "--other ***"),
    ],
)
def test_secrets_are_masked(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "--max-num-batched-tokens 512 --tokenizer a/b --hf-token --enforce-eager",
        "draft.mask_token_id=3 api_key=None",
        "hf://owner/name:config@train",
        "A server wrote token 7, which the target lacks.",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text
