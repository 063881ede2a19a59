"""Which tokenizers count as one."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from tests.support.reciter import write_sentencepiece
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.drafts import check_pair, check_tokenizers
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.text.tokens.vocabulary import StoredVocabulary


def add_special_tokens(backend):
    backend["added_tokens"] += [{"id": 258 + index, "content": f"<think{index}>"} for index in range(20)]


def rename_a_special_token(backend):
    backend["added_tokens"][0]["content"] = "<|eot|>"


def reuse_a_spare_token(backend):
    backend["model"]["vocab"]["<tool>"] = token = backend["model"]["vocab"].pop("ÿ")
    backend["added_tokens"].append({"id": token, "content": "<tool>"})


def append_a_pad(backend):
    backend["model"]["vocab"]["<pad>"] = 258


def swap_two_tokens(backend):
    vocabulary = backend["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def extend_the_vocabulary(backend):
    backend["model"]["vocab"] |= {f"word{index}": 258 + index for index in range(100)}


def edited(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    backend = json.loads((folder / "tokenizer.json").read_bytes())
    edit(backend)
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    return folder


def check(target, draft):
    check_pair(Settings(target=str(target), draft=str(draft)))


@pytest.mark.parametrize("edit", [add_special_tokens, rename_a_special_token, reuse_a_spare_token, append_a_pad])
def test_what_fine_tuning_does_to_a_tokenizer_is_no_difference(tiny, tmp_path, edit):
    other = edited(tiny(), tmp_path, edit)
    (other / "chat_template.jinja").write_text("another")
    check(tiny(), other)
    check(other, tiny())


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (swap_two_tokens, "differ in 2 token ids. For example, 64 is 'a' in the target and 'b' in the draft"),
        (extend_the_vocabulary, "differ in 100 token ids. For example, 258 is missing in the target and 'word0'"),
    ],
)
def test_other_tokens_are_refused_with_the_reason_and_a_remedy(tiny, tmp_path, edit, reason):
    with pytest.raises(StartupError, match=f"{reason}.*\n.*--draft ngram"):
        check(tiny(), edited(tiny(), tmp_path, edit))


def test_a_draft_needs_no_tokenizer_files(tiny, sibling):
    assert StoredVocabulary.read(Checkpoint("draft", sibling(tiny()))) is None
    check(tiny(), sibling(tiny()))


def test_the_format_of_the_files_is_no_difference(tiny, tmp_path):
    for name in ("old", "new", "plain"):
        (tmp_path / name).mkdir()
    old, new, plain = (Checkpoint(name, tmp_path / name) for name in ("old", "new", "plain"))
    AutoTokenizer.from_pretrained(write_sentencepiece(old.folder)).backend_tokenizer.save(
        f"{new.folder}/tokenizer.json"
    )
    target = Checkpoint("tiny", tiny())
    (plain.folder / "vocab.json").write_text(json.dumps(target.read_json("tokenizer.json")["model"]["vocab"]))
    check_tokenizers(old, new)
    check_tokenizers(target, plain)
    for draft in (old, new):
        with pytest.raises(StartupError, match="tokenizers differ"):
            check_tokenizers(plain, draft)


@pytest.mark.real_models
def test_real_families(real):
    smollm = real("HuggingFaceTB/SmolLM2-360M-Instruct"), real("HuggingFaceTB/SmolLM2-135M-Instruct")
    gpt2 = real("openai-community/gpt2"), real("distilbert/distilgpt2")
    check_tokenizers(*smollm)
    check_tokenizers(*gpt2)
    with pytest.raises(StartupError, match="tokenizers differ"):
        check_tokenizers(smollm[0], gpt2[1])
