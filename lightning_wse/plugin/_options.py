from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not a valid choice. Use one of {', '.join(map(repr, choices))}.")


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")


def check_positive(**numbers: object) -> None:
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, (int, float)) and number > 0):
            raise ValueError(f"{name} must be a positive number, not {number!r}.")


def check_scaling(factor: object, steps_per_increase: int, initial: object, least: object, most: object) -> None:
    check_counts(1, steps_per_increase=steps_per_increase)
    check_positive(loss_scaling_factor=None if factor == "dynamic" else factor)
    check_positive(initial_loss_scale=initial, min_loss_scale=least, max_loss_scale=most)
