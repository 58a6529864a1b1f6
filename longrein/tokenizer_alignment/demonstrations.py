"""A chat that someone else wrote, as the ids that the model would have seen and should have sampled."""

import numpy as np

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.reply_trials import turn_in
from longrein.types.errors import LongreinError
from longrein.types.messages import Conversation
from longrein.types.turns import Ids, common_prefix


def ids_of_chat(model: ChatModel, chat: Conversation, moment: float) -> Ids:
    chats, variables = list(map(model.chat, chat.messages)), model.variables(chat.template_args, moment)
    return model.vocabulary.encode(model.render(chats, variables, prompting=False))


def ids_of_reply(model: ChatModel, chat: Conversation, number: int, moment: float) -> tuple[Ids, int]:
    """A message's prompt, the message and the token that stops it, and where the message starts.

    It is rendered as the last message, since many templates drop the reasoning of earlier ones.
    """
    chats, variables = list(map(model.chat, chat.messages[: number + 1])), model.variables(chat.template_args, moment)
    answered = model.render(chats, variables, prompting=False)
    written = turn_in(model.render(chats[:-1], variables), answered)
    prompt = answered[: len(answered) - len(written)]
    if stop := model.stop_pattern.search(written):
        written = written[: stop.end()]
    else:  # Some models end a turn with the token that opens the next.
        calls = chat.messages[number].calls
        follower = probes.result("probe result", calls[-1].id) if calls else probes.QUESTION
        followed = model.render([*chats, model.chat(follower)], variables).rpartition(follower.text)[0]
        if not (stops := model.stop_pattern.findall(followed)):
            raise LongreinError("the chat template ends no assistant turn with a token that the model stops on.")
        written += stops[-1]
    asked, whole = model.vocabulary.encode(prompt), model.vocabulary.encode(prompt + written)
    if common_prefix(asked, whole) < len(asked):  # A token would span the two, which no sampled one can.
        whole = np.concatenate([asked, model.vocabulary.encode(written)])
    return whole, len(asked)
