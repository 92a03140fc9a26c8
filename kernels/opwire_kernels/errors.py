"""What a kernel raises for a value that is out of range, on any device."""


def index_error(value: int, extent: int) -> IndexError:
    expected = f"expected {-extent} to {extent - 1}" if extent else "it is empty"
    return IndexError(f"index {value} is out of range for an axis of size {extent}; {expected}")


def id_error(value: int, count: int) -> IndexError:
    return IndexError(f"id {value} is out of range; expected at least 0 and below {count}")


def probability_error(value: float) -> ValueError:
    return ValueError(f"got {value} for a probability; expected 0 to 1")


def image_error(value: float, batch: int) -> IndexError:
    expected = f"expected 0 to {batch - 1}" if batch else "it is empty"
    return IndexError(f"image {value:g} is out of range for a batch of {batch}; {expected}")
