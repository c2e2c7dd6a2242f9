import huggingface_hub
import numpy as np
import pytest

from autoshard import ShardingError
from autoshard.config.settings import TrainingSettings
from autoshard.trainer.data import load_corpus, sample_batch

TEXT = "A café sat\non the mat.\n"


def test_the_default_text_is_english_as_bytes(make_config):
    corpus = load_corpus(make_config(data={}))
    assert corpus.vocab_size == 256
    assert corpus.tokens.tobytes().count(b" the ") > 1000


@pytest.mark.parametrize(
    "content", [TEXT.encode(), TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()]
)
def test_byte_order_marks_and_line_endings_do_not_reach_the_model(make_config, tmp_path, content):
    (tmp_path / "text.txt").write_bytes(content)
    assert load_corpus(make_config()).tokens.tobytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "at byte 5. Save it as UTF-8"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        ("no byte-order mark".encode("utf-16-le"), "NUL bytes"),
        (b"12345678", "has 8 tokens, but one row needs 9"),
        (b"", "has 0 tokens"),
    ],
)
def test_unusable_text_is_refused(make_config, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(ShardingError, match=message):
        load_corpus(make_config())


def test_missing_text_is_refused(make_config):
    with pytest.raises(ShardingError, match=r"absent\.txt: No such file"):
        load_corpus(make_config(data={"text": "absent.txt"}))


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"pretrained": "tiny"}},
        {"data": {"text": "text.txt", "tokenizer": "tiny/tokenizer.json"}},
    ],
)
def test_a_tokenizer_comes_from_the_model_or_the_config(make_config, write_checkpoint, sections):
    write_checkpoint()
    corpus = load_corpus(make_config(**sections))
    assert corpus.tokens.tolist() == [0, 1, 2, 3, 4, 5] * 20
    assert corpus.vocab_size == 7


def test_a_model_with_no_tokenizer_is_refused(make_config, write_checkpoint, tmp_path):
    write_checkpoint()
    (tmp_path / "tiny/tokenizer.json").unlink()
    with pytest.raises(ShardingError, match=r"Set data\.tokenizer"):
        load_corpus(make_config(model={"pretrained": "tiny"}))


def test_a_name_that_is_no_path_is_asked_of_the_hub(
    make_config, write_checkpoint, tmp_path, monkeypatch
):
    def download(name, allow_patterns):
        if name != "someone/tiny":
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        return str(tmp_path / "tiny")

    write_checkpoint()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert load_corpus(make_config(model={"pretrained": "someone/tiny"})).vocab_size == 7
    with pytest.raises(ShardingError, match=r"'someone/other' cannot be fetched.*no connection"):
        load_corpus(make_config(model={"pretrained": "someone/other"}))


def test_batches_are_repeatable_windows_whose_labels_are_the_next_tokens():
    tokens, settings = np.arange(10), TrainingSettings(batch_size=64, sequence_length=8)
    batch = sample_batch(tokens, settings, 3)
    assert batch["tokens"].shape == (64, 8)
    assert set(batch["tokens"][:, 0]) == {0, 1}
    np.testing.assert_array_equal(batch["labels"], batch["tokens"] + 1)
    np.testing.assert_array_equal(batch["tokens"], sample_batch(tokens, settings, 3)["tokens"])
    assert not np.array_equal(batch["tokens"], sample_batch(tokens, settings, 4)["tokens"])
