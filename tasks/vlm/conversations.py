"""From a chat's messages to the sequences that teach its answers.

Each answer is learned after exactly the tokens that would precede it in generation. Where those continue the tokens of
the answer before it, as they do in most chat templates, the two share a sequence.
"""

from collections.abc import Sequence

from samestep.readers.image_text.schema.chats import (
    Message,
    answer_places,
    count_images,
    text_of,
)
from samestep.tasks.vlm.data.batches import Question, targets_of
from samestep.tasks.vlm.data.formats import Format, Shown

Answered = tuple[Question, list[int]]  # with the last answer's tokens


def sequences(
    format: Format, messages: list[Message], shown: Sequence[Shown], causal_turns: bool, kept: Sequence[int] | None
) -> list[Answered]:
    """`kept` says how many tokens of each answer are learned, if not all."""
    places = answer_places(messages)
    answers = format.answer_ids([text_of(messages[place]["content"]) for place in places])
    if kept is not None:
        answers = [answer[:length] for answer, length in zip(answers, kept, strict=True)]
    found: list[Answered] = []
    for place, answer in zip(places, answers, strict=True):
        if answer:
            question = format.ask(messages[:place], shown[: count_images(messages[:place])], causal_turns)
            if found and _continues(question, *found[-1]):
                question.earlier = targets_of(*found.pop())
            found.append((question, answer))
    return found


def _continues(question: Question, before: Question, answer: list[int]) -> bool:
    """The answer's last token is no input, so a template may end an earlier turn with another one."""
    inputs = before.ids + answer[:-1]
    return question.prefix == before.prefix and question.ids[: len(inputs)] == inputs
