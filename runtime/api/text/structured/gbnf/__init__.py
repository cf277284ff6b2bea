"""llama.cpp's grammar format, GBNF, written as Lark with the same sentences.

GBNF has no lexer. llguidance has a greedy one: while any terminal can take the next character, none ends. So if
`"=" [a-z ]* " x"` is three terminals, the second swallows the third and no sentence can end. With a terminal for each
character no sentence is lost, but masks are many times slower.

So `parser` reads the grammar as a graph of `expressions`, `conflicts` finds those that compete for a character, and
`terminals` makes every expression a terminal unless it is recursive or has such a conflict. `writer` gives the Lark.
"""
