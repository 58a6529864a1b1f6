"""A chat that someone else wrote, as the ids that the model would have seen and should have sampled."""

import numpy as np

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.format_detection import text_from_reply_on
from longrein.types.errors import LongreinError
from longrein.types.messages import Conversation
from longrein.types.turns import Ids, common_prefix


def ids_of_chat(model: ChatModel, chat: Conversation, moment: float) -> Ids:
    """Tokenize a whole chat with no generation prompt. `moment` is the date that the template sees."""
    messages = [model.to_template_message(message) for message in chat.messages]
    variables = model.variables(chat.template_args, moment)
    return model.vocabulary.encode(model.render(messages, variables, add_generation_prompt=False))


def ids_of_reply(model: ChatModel, chat: Conversation, number: int, moment: float) -> tuple[Ids, int]:
    """Tokenize one assistant message with its prompt and its stop token. Also return the length of the prompt.

    The message is rendered as the last one, since many templates drop the reasoning of earlier ones.
    """
    messages = [model.to_template_message(message) for message in chat.messages[: number + 1]]
    variables = model.variables(chat.template_args, moment)
    answered = model.render(messages, variables, add_generation_prompt=False)
    reply = text_from_reply_on(model.render(messages[:-1], variables), answered)
    prompt = answered[: len(answered) - len(reply)]
    if stop := model.stop_pattern.search(reply):
        reply = reply[: stop.end()]
    else:  # Some models end a turn with the token that opens the next.
        calls = chat.messages[number].calls
        next_message = probes.result("probe result", calls[-1].id) if calls else probes.QUESTION
        continued = model.render([*messages, model.to_template_message(next_message)], variables)
        stop_tokens = model.stop_pattern.findall(continued.rpartition(next_message.text)[0])
        if not stop_tokens:
            raise LongreinError("the chat template ends no assistant turn with a token that the model stops on.")
        reply += stop_tokens[-1]
    prompt_ids = model.vocabulary.encode(prompt)
    ids = model.vocabulary.encode(prompt + reply)
    if common_prefix(prompt_ids, ids) < len(prompt_ids):  # A token would span the two, which no sampled one can.
        ids = np.concatenate([prompt_ids, model.vocabulary.encode(reply)])
    return ids, len(prompt_ids)
