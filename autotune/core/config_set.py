"""The configs that a kernel declares, and those of them that `where` and pruning allow for one call."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from autotune.core.call import Call, Callback
from autotune.core.config import Config
from autotune.core.fingerprint import Json, code_hash, combined_hash, encode, fingerprint
from autotune.core.space import Product, Space

# What the filters that name no kernel argument have said of a point.
REJECTED, _NOT_ASKED, _ACCEPTED = 0, 1, 2


def parse_configs(configs: object) -> Space | list[Any]:
    if isinstance(configs, (Space, list)):
        declared = configs
    elif configs is None:
        declared = []
    elif isinstance(configs, Iterable) and not isinstance(configs, (Mapping, str)):
        declared = list(configs)
    else:
        hint = "a dict of lists is written Space(**values)" if isinstance(configs, Mapping) else f"got {configs!r}"
        if callable(configs) or hasattr(configs, "fn"):
            hint = "write @autotune(configs), with the brackets. Configs that depend on the call need Space.where"
        raise TypeError(f"configs is a Space, or a list of triton.Config or dicts; {hint}")
    for position, config in enumerate(declared if isinstance(declared, list) else ()):
        is_dict = isinstance(config, Mapping) and all(isinstance(name, str) for name in config)
        if not is_dict and not hasattr(config, "all_kwargs"):
            raise TypeError(f"configs[{position}] must be a triton.Config or a dict of parameters; got {config!r}")
    return declared


class ConfigSet:
    """The configs that a kernel declares, with the rules for pruning them.

    `takes` lists the `triton.Config` options, such as `num_warps`, that the kernel accepts. `show` converts a config
    for a pruning function, and `show_arguments` gives that function its `named_args`.
    """

    def __init__(
        self,
        declared: Space | list[Any],
        pruning: Mapping[str, Any],
        takes: Collection[str] = (),
        show: Callable[[Config], Any] = lambda config: config,
        show_arguments: Callable[[Call], dict[str, Any]] = lambda call: dict(call.named),
    ) -> None:
        self.declared, self.pruning = declared, pruning
        self._takes, self._show, self._show_arguments = takes, show, show_arguments
        self._products = declared.products if isinstance(declared, Space) else ()
        self._listed = [] if self._products else [self.read(config) for config in declared]
        groups = [*(product.axes for product in self._products), *self._listed]
        self.names = tuple(dict.fromkeys(name for group in groups for name in group))
        self.filters = list(dict.fromkeys(f for product in self._products for f in product.filters))
        self.hooks = tuple({id(each.pre_hook): each.pre_hook for each in self._listed if each.pre_hook}.values())
        self.is_single = len(self._listed) + sum(product.size for product in self._products) == 1
        self._verdicts: dict[Hashable, tuple[str, bytearray]] = {}
        self._as_last_seen = self._as_declared_now()

    @property
    def is_outdated(self) -> bool:
        """Whether the declared list was changed in place. A change by a pruning function does not count."""
        return self._as_declared_now() != self._as_last_seen

    @functools.cached_property
    def extent(self) -> tuple[int, str]:
        """How many configs are declared before filtering, and a hash of them."""
        products = self._products[: getattr(self.declared, "hashed_products", None)]
        axes = [encode(list(product.axes.items())) for product in products]
        count = len(self._by_id) + sum(product.size for product in products)
        return count, combined_hash(repr([axes, sorted(self._by_id)]))

    def read(self, config: Any) -> Config:
        """A `triton.Config` or a dict, as it is now."""
        if isinstance(config, Mapping):
            return config if isinstance(config, Config) else Config(config)
        wanted = {*config.kwargs, *self._takes}
        values = {name: value for name, value in config.all_kwargs().items() if name in wanted}
        return Config(values, config.pre_hook, origin=config)

    def parts(self) -> list[dict[str, list[Json]]]:
        """As `ConfigView.parts`, for every declared config."""
        return [*(product.encoded for product in self._products), *_Listed(self._listed).parts()]

    def watches(self, name: str) -> bool:
        """Whether some `where` looks at this argument."""
        return any(f.takes_all or name in f.names for f in self.filters)

    def __iter__(self) -> Iterator[Config]:
        """Every config, before anything that depends on a call."""
        return map(Config, self.declared) if self._products else iter(self._by_id.values())

    def find(self, encoded: Mapping[str, Json], id: str) -> Config | None:
        """The declared config that a file holds as `encoded`."""
        points = (product.decode(encoded) for product in self._products)
        return next((Config(point) for point in points if point is not None), None) or self._by_id.get(id)

    def might_allow(self, config: Config, partial: Call) -> bool:
        """Whether the filters that need no more than a factory's arguments accept a config."""
        return not self._products or any(
            product.decode(config.encoded) is not None and product.accepts({**partial.named, **config}, None)
            for product in self._products
        )

    def allowed(self, call: Call, device: str = "") -> ConfigView:
        """The configs that a call may use. Verdicts are remembered by `device`, since a filter may read its limits."""
        parts = [self._part(product, call, device) for product in self._products]
        allowed: ConfigView = _Filtered(parts, call) if parts else _Listed(self._by_id.values())
        if self.pruning and not self.is_single:
            configs = list(allowed)
            return _Listed(self._prune(configs, call), "prune_configs_by") if configs else allowed
        return allowed

    @functools.cached_property
    def _by_id(self) -> dict[str, Config]:
        return {config.id: config for config in self._listed}

    def _part(self, product: Product, call: Call, device: str) -> _Part:
        """A product for one call, with its earlier verdicts, unless a variable that the filters read has changed."""
        if not (fixed := tuple(f for f in product.filters if f.sees_only(product.axes, call))):
            return _Part(product, call, (), None)
        place, others = (id(product), fixed, device), [f.fn for f in self.filters]
        code = "".join(fingerprint(f.fn, beside=others).digest for f in fixed)
        if (known := self._verdicts.get(place)) is None or known[0] != code:
            known = self._verdicts[place] = code, bytearray([_NOT_ASKED]) * len(product.numbers)
        return _Part(product, call, fixed, known[1])

    def _as_declared_now(self) -> list[tuple[Config, object]]:
        return [] if self._products else [(config, config.pre_hook) for config in map(self.read, self.declared)]

    def _prune(self, configs: list[Config], call: Call) -> list[Config]:
        shown = [config.origin or self._show(config) for config in configs]
        # A pruning function may hand back what it was given, change that in place, or make new configs.
        as_shown = {id(view): (self.read(view), config) for view, config in zip(shown, configs, strict=True)}
        keywords = {**call.kwargs, **call.launch}
        if prune := self.pruning.get("early_config_prune"):
            configs = []
            for view in parse_configs(prune(list(shown), self._show_arguments(call), **keywords)):
                before, original = as_shown.get(id(view), (None, None))
                now = self.read(view)
                configs.append(original if original is not None and now == before else now)
        if model := self.pruning.get("perf_model"):
            top_k = self.pruning.get("top_k", 1.0)
            top_k = max(1, int(len(configs) * top_k)) if isinstance(top_k, float) else top_k
            if len(configs) > top_k:
                arguments = {**call.named, **keywords}
                configs.sort(key=lambda config: model(**{**arguments, **self.read(self._show(config))}))
                del configs[top_k:]
        self._as_last_seen = self._as_declared_now()
        return configs


class ConfigView:
    """The configs that one call may use."""

    filter = "where"  # The option to blame if no config is allowed.

    def __iter__(self) -> Iterator[Config]:
        raise NotImplementedError

    def find(self, encoded: Mapping[str, Json], id: str) -> Config | None:
        raise NotImplementedError

    def parts(self) -> list[dict[str, list[Json]]]:
        """Cartesian products of encoded values that together contain every allowed config."""
        raise NotImplementedError

    def for_call(self, call: Call) -> ConfigView:
        """The same configs, for a call that filters cannot tell from this view's own."""
        return self

    def axes(self) -> list[Mapping[str, Sequence[Any]]]:
        """As `parts`, with the values themselves."""
        return [{name: [value] for name, value in config.items()} for config in self]

    def verdicts(self) -> list[bytearray | None]:
        """For each of `parts`, if known, a byte for each point in order. `REJECTED` marks a point to pass over."""
        return []

    @property
    def id(self) -> str:
        """A hash that identifies this set without enumerating it. Empty if the set is a list."""
        return ""


class _Listed(ConfigView):
    def __init__(self, configs: Iterable[Config], filter: str = "configs") -> None:
        self._by_id = {config.id: config for config in configs}
        self.filter = filter

    def __iter__(self) -> Iterator[Config]:
        return iter(self._by_id.values())

    def find(self, encoded: Mapping[str, Json], id: str) -> Config | None:
        return self._by_id.get(id)

    def parts(self) -> list[dict[str, list[Json]]]:
        return [{name: [value] for name, value in config.encoded.items()} for config in self]


class _Part:
    """A product as one call sees it. The `fixed` filters name no argument, so `verdicts` keeps their answers."""

    def __init__(self, product: Product, call: Call, fixed: tuple[Callback, ...], verdicts: bytearray | None) -> None:
        self.product, self.verdicts = product, verdicts
        self._call, self.fixed = call, fixed
        self._rest = Product(product.axes, tuple(f for f in product.filters if f not in fixed))

    def configs(self) -> Iterator[Config]:
        numbers: Iterable[int] = self.product.numbers
        if self.verdicts is not None:  # This passes over the rejected points without a step of Python for each.
            numbers = map(re.Match.start, re.finditer(b"[^%c]" % REJECTED, self.verdicts))
        return (config for config in map(self.config, numbers) if config is not None)

    def config(self, number: int) -> Config | None:
        """The config with this number, if all the filters accept it."""
        point, verdicts, left = self.product.point(number), self.verdicts, self.product
        if verdicts is not None:
            if verdicts[number] == _NOT_ASKED:
                verdicts[number] = self._ask(point)
            if verdicts[number] == REJECTED:
                return None
            left = self._rest if verdicts[number] == _ACCEPTED else left
        return Config(point) if left.accepts(point, self._call) else None

    def _ask(self, point: Mapping[str, Any]) -> int:
        try:
            for where in self.fixed:
                if not where(None, point):
                    return REJECTED
        except Exception:  # It may rely on an earlier filter to keep this point from it. So all are asked, in order.
            return _NOT_ASKED
        return _ACCEPTED


class _Filtered(ConfigView):
    def __init__(self, parts: list[_Part], call: Call) -> None:
        self._parts, self._products, self._call = parts, [part.product for part in parts], call

    def __iter__(self) -> Iterator[Config]:
        seen = set()
        for part in self._parts:
            for config in part.configs():
                if config.id not in seen:
                    seen.add(config.id)
                    yield config

    def find(self, encoded: Mapping[str, Json], id: str) -> Config | None:
        for part in self._parts:
            if (number := part.product.number_of(encoded)) is not None and (config := part.config(number)) is not None:
                return config
        return None

    def verdicts(self) -> list[bytearray | None]:
        return [part.verdicts for part in self._parts]

    def axes(self) -> list[Mapping[str, Sequence[Any]]]:
        return [product.axes for product in self._products]

    def for_call(self, call: Call) -> ConfigView:
        return _Filtered([_Part(part.product, call, part.fixed, part.verdicts) for part in self._parts], call)

    def parts(self) -> list[dict[str, list[Json]]]:
        return [product.encoded for product in self._products]

    @functools.cached_property
    def id(self) -> str:
        described = [(encode(list(p.axes.items())), [self._describe(f, p) for f in p.filters]) for p in self._products]
        return combined_hash(repr(described))

    def _describe(self, where: Callback, product: Product) -> object:
        named = self._call.named
        sources = named if where.takes_all else where.sources(self._call, {*named, *product.axes}).values()
        arguments = [(encode(named[name]), _strides(named[name])) for name in sources if name in named]
        return code_hash(where.fn), arguments


def _strides(value: Any) -> object:
    return value.stride() if callable(getattr(value, "stride", None)) else getattr(value, "strides", None)
