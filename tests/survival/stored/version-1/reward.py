def length(completions, **_):
    return [len(text) for text in completions]
