import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from triton_ssd.errors import RequestError
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import ProcessorSettings

LOGITS = np.float32([1, -2, 3, -4, 5, 0.5])
PROMPT = (0, 1, 1)
tokens = st.lists(st.integers(0, 4), max_size=4).map(tuple)


def shaped(processors, settled, suffix=()):
    processor = LogitsProcessor(processors, len(LOGITS))
    for part in settled:
        processor.extend(part)
    return processor.process(LOGITS, suffix).tolist()


@given(tokens, tokens, st.sampled_from([0.5, 1.3]))
def test_processing_is_that_of_transformers_wherever_committed_tokens_end(output, suffix, penalty):
    bias, bad_words = {2: -7.0, 3: 9.0}, ((1, 2), (2, 2, 3), (1, 1, 4))
    processors = [
        SequenceBiasLogitsProcessor([[[token], value] for token, value in bias.items()]),
        RepetitionPenaltyLogitsProcessor(penalty),
        NoBadWordsLogitsProcessor(list(map(list, bad_words))),
        MinNewTokensLengthLogitsProcessor(len(PROMPT), 3, [5]),
    ]
    expected = LogitsProcessorList(processors)(torch.tensor([PROMPT + output + suffix]), torch.tensor(LOGITS[None]))
    processors = ProcessorSettings(penalty, 0, 0, tuple(bias.items()), bad_words, 3, (5,), len(PROMPT))
    assert shaped(processors, [PROMPT, output], suffix) == pytest.approx(expected[0].tolist())


@pytest.mark.parametrize(("settled", "suffix"), [([PROMPT], (1, 2, 2)), ([(*PROMPT, 1, 2)], (2,))])
def test_presence_and_frequency_count_the_output_alone(settled, suffix):
    processors = ProcessorSettings(presence_penalty=0.5, frequency_penalty=2, prompt_length=len(PROMPT))
    assert shaped(processors, settled, suffix) == (LOGITS - [0, 2.5, 4.5, 0, 0, 0]).tolist()


def test_a_suffix_leaves_no_trace():
    processor = LogitsProcessor(ProcessorSettings(frequency_penalty=1), len(LOGITS))
    assert processor.process(LOGITS, (2, 2))[2] == 1
    assert processor.process(LOGITS, ()).tolist() == [1, -2, 3, -4, 5, 0.5]


def test_ids_beyond_a_models_rows_are_ignored():
    assert (
        shaped(ProcessorSettings(logit_bias=((6, 1.0), (-1, 1.0)), bad_words=((2**40,),)), [PROMPT]) == LOGITS.tolist()
    )


@pytest.mark.parametrize(
    "given",
    [{"repetition_penalty": 0}, {"presence_penalty": np.nan}, {"logit_bias": ((1, np.inf),)}, {"bad_words": ((),)}],
)
def test_settings_out_of_range_cannot_be_built(given):
    with pytest.raises(RequestError):
        ProcessorSettings(**given)
