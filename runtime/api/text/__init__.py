"""Text in and out: the tokenizer, chat templates, tool calls and grammars."""
