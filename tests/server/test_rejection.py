from tests.support.pipeline import CLASSICAL, Pipeline, decoder
from tests.support.serving import PROMPT, greedy
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.text.chat.tokenizer import Tokenizer


def test_the_server_samples_by_the_rule_and_the_c_that_it_was_given(serve, tiny, sibling):
    target, draft = tiny(), sibling(tiny())
    server = serve(
        draft=draft, acceptance="rejection", saguaro_c=0.25, mode="ssd", lookahead=1, fallback="redraft", **CLASSICAL
    )
    server.wait_for_health("ready")

    def in_memory(**rule):
        pair = decoder(target), decoder(draft, role="draft")
        pipeline = Pipeline(*pair, lookahead=1, fallback="redraft", **CLASSICAL, **rule)
        prompt = Tokenizer(Checkpoint("tiny", target)).encode(PROMPT)
        return [pipeline.generate(prompt, 3, sampling=Sampling(0.75, seed=seed)).tokens[:2] for seed in range(24)]

    # Whether a later token has a draw depends on timing. The second has one: a miss waits for it.
    served = [server.generate(temperature=0.75, seed=seed, max_tokens=3).token_ids[:2] for seed in range(24)]
    assert served == in_memory(acceptance=Acceptance.REJECTION, saguaro_c=0.25)
    assert served not in (in_memory(), in_memory(acceptance=Acceptance.REJECTION))
    assert server.generate().token_ids == greedy(target)
