from tests.support.pipeline import Pipeline, decoder
from tests.support.serving import PROMPT, greedy
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.text.tokenizer import Tokenizer


def test_the_server_samples_by_the_rule_and_the_c_that_it_was_given(serve, tiny, sibling):
    target, draft = tiny(), sibling(tiny())
    server = serve(draft=draft, acceptance="rejection", saguaro_c=0.25, mode="ssd", lookahead=4, branches=8)
    server.wait_for_health("ready")

    def in_memory(**rule):
        pipeline = Pipeline(decoder(target), decoder(draft, role="draft"), **rule)
        prompt = Tokenizer(Checkpoint("tiny", target)).encode(PROMPT)
        return pipeline.generate(prompt, 30, sampling=Sampling(0.75, seed=1)).tokens

    served = server.generate(temperature=0.75, seed=1).token_ids
    assert served == in_memory(acceptance=Acceptance.REJECTION, saguaro_c=0.25)
    assert served not in (in_memory(), in_memory(acceptance=Acceptance.REJECTION))
    assert server.generate().token_ids == greedy(target)
