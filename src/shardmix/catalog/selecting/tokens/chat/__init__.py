"""Turns chats into token ids with labels, by the model's own template.

A chat is rendered once, as `apply_chat_template` renders it, and is then tokenized whole.

- `messages.py` reads a stored chat in any of its forms.
- `loading.py` finds a tokenizer's templates.
- `template.py` runs one in a sandbox, and notes which part of the text each message gives.
- `turns.py` finds in that text what the assistant says.
- `trials.py` tries the template on a stand-in for each shape of chat. That shows whether it drops
  or mistakes anything, and which way of finding the turns is right for it.
- `offsets.py` tokenizes the text, and finds the tokens of the turns.
- `encoder.py` puts these together, and labels the tokens.
"""

from shardmix.catalog.selecting.tokens.chat.encoder import ChatEncoder

__all__ = ["ChatEncoder"]
