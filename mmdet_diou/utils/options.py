"""The options that a class takes from a config, and the error for any other key."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from inspect import Parameter, signature


def get_option_names(cls: type, method_name: str = '__init__') -> tuple[str, ...]:
    """List the parameters with a default that a method takes, in ``cls`` and in its bases.

    Args:
        cls: The class to inspect.
        method_name: The name of the method.

    Returns:
        The parameter names without duplicates, those of the most derived class first.
    """
    methods = [getattr(base, method_name) for base in cls.__mro__ if method_name in vars(base)]
    parameters = [item for method in methods for item in signature(method).parameters.values()]
    return tuple({item.name: None for item in parameters if item.default is not Parameter.empty})


def check_unknown_options(owner: str, keys: Iterable[str], option_names: Sequence[str]) -> None:
    """Reject a config key that is not an option, suggesting the closest one.

    Args:
        owner: The class or config key that the message names.
        keys: The keys to check.
        option_names: The valid keys.

    Raises:
        TypeError: If a key is not in ``option_names``.
    """
    for key in keys:
        if key not in option_names:
            close_matches = get_close_matches(key, option_names, n=1)
            suggestion = f' Did you mean {close_matches[0]!r}?' if close_matches else ''
            raise TypeError(
                f'{owner} has no option {key!r}; it takes {", ".join(option_names)}.{suggestion} '
                'If the key is inherited from a base config, add _delete_=True to the dict.'
            )
