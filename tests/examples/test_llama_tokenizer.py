import json

import pytest
from llama_files import CheckpointError
from llama_tokenizer import Tokenizer

TEMPLATE = "{{ bos_token }}[{{ messages[0].content }}]{% if add_generation_prompt %}>{% endif %}"


def test_without_a_template_the_prompt_is_plain_text(checkpoint):
    tokenizer = Tokenizer(checkpoint())
    assert tokenizer.start == [1]
    assert tokenizer.prompt("hi") == [1, *tokenizer.encode("hi")]
    assert tokenizer.decode(tokenizer.prompt("hi")) == "hi"


@pytest.mark.parametrize("inline", [TEMPLATE, [{"name": "default", "template": TEMPLATE}], None])
def test_chat_template(checkpoint, inline):
    folder = checkpoint()
    settings = {"bos_token": {"content": "<s>"}, "chat_template": inline}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if inline is None:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = Tokenizer(folder)
    assert tokenizer.prompt("hi") == [1, *tokenizer.encode("[hi]>")]


def test_stop_tokens_come_from_both_configs(checkpoint):
    folder = checkpoint()
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert Tokenizer(folder).stop == {2, 7, 8}


def test_saved_truncation_is_ignored(checkpoint):
    path = checkpoint() / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation}))
    assert len(Tokenizer(path.parent).encode("a" * 20)) == 20


def test_errors(checkpoint):
    folder = checkpoint(vocab_size=16)
    with pytest.raises(CheckpointError, match="the model has only 16"):
        Tokenizer(folder).encode("z")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('needs a system turn') }}")
    with pytest.raises(CheckpointError, match="needs a system turn"):
        Tokenizer(folder).prompt("1")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"Cannot load .*tokenizer\.json"):
        Tokenizer(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        Tokenizer(folder)
