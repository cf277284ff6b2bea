"""Makes Triton's interpreter faster."""


def patch_once_a_launch():
    """It patches the whole language again for each call of one jit function by another. Once a module is enough."""
    from triton.runtime import interpreter

    launch, call, patched = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    def call_patched(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_patched
