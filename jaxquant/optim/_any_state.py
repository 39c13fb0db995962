QuantizedState = type("Q", (), {})


def quantize_state(): ...
