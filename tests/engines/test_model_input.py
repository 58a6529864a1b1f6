"""Two pictures of one size have the same ids. Nothing may take the two for one prefix, or drop either."""

import random

import msgspec
import numpy as np
import pytest
import xxhash

from longrein.engines.apis import CLIENTS
from longrein.engines.builtin.cache import CachedSequence, TokenCache
from longrein.engines.builtin.sampling import SamplingParams
from longrein.engines.builtin.scheduler import GenerationJob
from longrein.engines.clients.base import engine_session
from longrein.engines.generation import GenerateRequest
from longrein.runtime.http import listen, serving, url_of
from longrein.testing.scripted_engine import ScriptedEngine
from longrein.trainer.batch import Sample
from longrein.trainer.packing import TreePacker
from longrein.trajectories.tree import TokenTree
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.errors import LongreinError
from longrein.types.inputs import ModelInput, concatenate_inputs
from longrein.types.media import MediaSpan
from longrein.types.messages import Message, Text
from longrein.types.turns import RecordedRequest, Sampling, Turn, as_ids

PLACEHOLDER = 9


def input_of(*pieces):
    """A number is a text token, and a word is a picture of four placeholders."""
    ids = []
    media = []
    for piece in pieces:
        if isinstance(piece, str):
            media.append(MediaSpan(start=len(ids), length=4, content_hash=piece))
            ids += [PLACEHOLDER] * 4
        else:
            ids.append(piece)
    return ModelInput(as_ids(ids), tuple(media))


CAT = input_of(1, 2, "cat", 3)
DOG = input_of(1, 2, "dog", 3)
SPELLED_OUT = ModelInput(CAT.ids)
PAIRS = pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (CAT, DOG, 2),
        (CAT, SPELLED_OUT, 2),
        (SPELLED_OUT, CAT, 2),
        (CAT, input_of(1, 2, "cat", 4), 6),
        (input_of("cat", 3), input_of("dog", 3), 0),
        (input_of("cat", 1, "cat", 3), input_of("cat", 1, "dog", 3), 5),
        (input_of(1, 2), CAT, 2),
    ],
)


def sample_of(model_input, number):
    last = np.array([len(model_input) - 1])
    return Sample(ids=model_input.ids, positions=last, target_index=np.array([number]), media=model_input.media)


def add_turn(tree, prompt, sampled=(7,)):
    parent, shared = tree.locate(prompt, "policy")
    run = prompt.followed_by(sampled).between(shared, len(prompt) + len(sampled))
    turn = Turn(
        episode="episode",
        number=len(tree.turns),
        call="call",
        choice=0,
        policy="policy",
        side=False,
        parent=parent,
        shared=shared,
        run=run.ids,
        media=run.media,
        prompt_hash=prompt.digest(),
        prefill=as_ids([]),
        logprobs=np.zeros(len(sampled)),
        versions=as_ids([0] * len(sampled)),
        sampled_hash="",
        request=RecordedRequest(messages=()),
        reply=Message("assistant"),
        trimmed=False,
        sampling=Sampling(),
        finish_reason="end",
        started=0,
        ended=0,
    )
    tree.add(turn)
    return turn


@PAIRS
def test_the_packer_shares_nodes_only_as_far_as_the_media_agree(first, second, shared):
    assert len(TreePacker([sample_of(first, 0), sample_of(second, 1)])) == len(first) + len(second) - shared


@PAIRS
def test_the_token_tree_branches_where_the_media_differ_and_gives_each_prompt_back(first, second, shared):
    tree = TokenTree()
    turns = [add_turn(tree, first), add_turn(tree, second)]
    assert turns[1].shared == shared
    assert len(tree.branches()) == 2
    for turn, prompt in zip(turns, (first, second), strict=True):
        rebuilt = tree.prompt_input(turn)
        assert (rebuilt.ids.tolist(), rebuilt.media) == (prompt.ids.tolist(), prompt.media)


def test_a_turn_that_goes_on_from_the_same_picture_is_on_its_branch():
    tree = TokenTree()
    first = add_turn(tree, CAT)
    other = add_turn(tree, DOG.followed_by([7, 5]))
    later = add_turn(tree, CAT.followed_by([7, 5]))
    assert tree.branches() == [[other], [first, later]]


@PAIRS
def test_the_kv_cache_shares_slots_only_as_far_as_the_media_agree(first, second, shared):
    cache = TokenCache(100)
    sequences = [CachedSequence(first), CachedSequence(second)]
    for sequence in sequences:
        while sequence.uncached:
            cache.extend(sequence)
    assert len(set(sequences[0].path) & set(sequences[1].path)) == shared
    assert [node.token for node in sequences[1].path] == second.ids.tolist()


def test_the_prompt_hash_covers_media_and_is_that_of_the_ids_for_text():
    assert len({CAT.digest(), DOG.digest(), SPELLED_OUT.digest()}) == 3
    assert CAT.digest() == input_of(1, 2, "cat", 3).digest()
    stored_form = b"".join(token.to_bytes(4, "little") for token in (1, 2, 9, 9, 9, 9, 3))
    assert SPELLED_OUT.digest() == xxhash.xxh3_128_hexdigest(stored_form)


@pytest.mark.parametrize("seed", range(5))
def test_a_micro_batch_is_never_cut_inside_a_span(seed):
    rng = random.Random(seed)
    lists = [rng.choices([1, 2, "cat", "dog"], k=rng.randint(1, 6)) for _ in range(40)]
    samples = [sample_of(input_of(*pieces), number) for number, pieces in enumerate(lists)]
    trees = TreePacker(samples).trees(rng.randint(5, 40), 2)
    assert len(trees) > 2
    contexts = {}
    for tree in trees:
        spans = {span.start: span for span in tree.media}
        path = []  # The depth at which each piece starts, with the piece.
        ends_at = {}
        node = 0
        while node < len(tree):
            depth = int(tree.position_ids[node])
            piece = spans[node].content_hash if node in spans else int(tree.tokens[node])
            path = [entry for entry in path if entry[0] < depth] + [(depth, piece)]
            node += spans[node].length if node in spans else 1
            ends_at[node - 1] = [piece for _, piece in path]
        for number, position in zip(tree.target_index.tolist(), tree.positions.tolist(), strict=True):
            contexts[number] = ends_at[position]
    assert contexts == dict(enumerate(lists))


def test_an_input_is_cut_only_between_spans():
    pieces = [CAT.between(0, 2), CAT.between(2, 6), CAT.between(6, 7)]
    assert concatenate_inputs(pieces).digest() == CAT.digest()
    for start, end in ((0, 3), (5, 7), (3, 4)):
        with pytest.raises(ValueError, match="would split"):
            CAT.between(start, end)
    with pytest.raises(ValueError, match="outside the input's 5 tokens"):
        ModelInput(CAT.ids[:5], CAT.media)


@pytest.mark.parametrize("api", CLIENTS)
async def test_an_engine_client_refuses_media_and_sends_nothing(api):
    engine = ScriptedEngine(lambda _: [1], str)
    request = GenerateRequest(prompt=CAT, sampling=Sampling(max_tokens=2)).continued_after([5])
    with listen("127.0.0.1", 0) as listener:
        async with serving(engine.create_app(), listener), engine_session() as session:
            with pytest.raises(LongreinError, match="takes only text"):
                await CLIENTS[api](session, url_of(listener)).generate(request)
    assert not engine.log


def test_the_built_in_engine_and_readers_of_ids_refuse_media():
    with pytest.raises(LongreinError, match="The built-in engine takes only text"):
        GenerationJob(prompt=CAT, params=SamplingParams(), emit=print)
    tree = TokenTree()
    add_turn(tree, CAT)
    with pytest.raises(LongreinError, match="takes only text"):
        tree.sequences()


async def test_the_store_refuses_media(tmp_path):
    with TrajectoryWriter(tmp_path / "shard.sqlite") as writer:
        with pytest.raises(LongreinError, match="The trajectory store takes only text"):
            await writer.add_turn(add_turn(TokenTree(), CAT))
        assert not (await writer.read(lambda stored: stored.tree("episode"))).turns


def test_a_message_part_of_unknown_type_is_refused_and_not_dropped():
    class Image(msgspec.Struct, frozen=True):
        content_hash: str

    parts = (Text("Look."), Image("cat"))
    with pytest.raises(LongreinError, match="but no Image"):
        Message("user", parts).as_chat()
    with pytest.raises(LongreinError, match="but no Image"):
        Message.assistant(parts)
