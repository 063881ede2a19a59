"""Refuses a draft whose token ids mean something else than the target's. Its proposals would all be rejected."""

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download
from triton_ssd.deploy.plans import find_draft, find_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.text.vocabulary import Vocabulary


def check_pair(settings: Settings) -> None:
    """Needs no weights, and downloads none."""
    if draft := find_draft(settings):
        check_tokenizers(download(find_target(settings), weights=False), download(draft, weights=False))


def check_tokenizers(target: Checkpoint, draft: Checkpoint) -> None:
    """A draft without tokenizer files is taken on trust: a wrong one costs speed, and never changes the output."""
    if not (drafts := Vocabulary.read(draft)) or not (targets := Vocabulary.read(target)):
        return
    if conflicts := targets.conflicts(drafts):
        token = conflicts[0]
        in_target, in_draft = (
            f"{each.pieces[token]!r:.40}" if token in each.pieces else "missing" for each in (targets, drafts)
        )
        raise StartupError(
            f"{draft.name} cannot draft for {target.name}: their tokenizers differ in {len(conflicts)} token ids. "
            f"For example, {token} is {in_target} in the target and {in_draft} in the draft.",
            "Choose a draft from the target's family, or --draft ngram, which suits any target.",
        )
