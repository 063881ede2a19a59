"""From a row of logits to a token. In the order in which a row passes through them:

settings      how one request picks its tokens
processor     its penalties and bans, the `masks` of its `grammar`, and the `budget` of its thought
sampler       temperature and cuts, and the pick under the shared `noise`
rules         how draft and target each pick, under shared noise or by rejection sampling
acceptance    what the draft says at a node, and which drafted tokens the target accepts

`vocabulary` spells tokens as bytes. `token_noise` is the noise of one token, for code that loads no tensor library.
"""
