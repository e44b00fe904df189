"""The shape of a model, and its place in the model file's record."""

from dataclasses import asdict, dataclass
from typing import Any

from fasthp.errors import require_choice, require_integer
from fasthp.kernels.operands import MAX_FEATURES, MAX_OUTPUTS, MAX_WIDTH, Network
from fasthp.sphere.grids import MAX_NSIDE
from fasthp.sphere.levels import EquirectLevels, Frame, HealpixLevels, Levels, keep_finest, nside_ladder
from fasthp.sphere.rings import Region, is_power_of_two

MAX_DEPTH = 16
PRECISIONS = ("float32", "float16", "int8")  # of a stored grid, from the largest to the smallest

Shapes = dict[str, tuple[int, ...]]  # of a model's tensors, by name


@dataclass(frozen=True)
class Architecture:
    """A pyramid of grids whose features feed a ReLU network."""

    levels: Levels
    features: int  # a level
    width: int
    depth: int
    outputs: int
    skip: bool  # whether feature c of every level is also added straight to output c
    timed: bool = False  # whether the time is a last input of the network
    detail: Levels | None = None  # one finer level, which the network does not read: it is added to the outputs

    def __post_init__(self) -> None:
        require_integer("the number of fields", self.outputs, 1, MAX_OUTPUTS)
        require_integer("the number of features", self.features, self.outputs if self.skip else 1, MAX_FEATURES)
        require_integer("the width", self.width, 1, MAX_WIDTH)
        require_integer("the depth", self.depth, 1, MAX_DEPTH)
        require_integer("levels times features", self.network.inputs, 1, MAX_WIDTH - 1)

    @property
    def name(self) -> str:
        return self.levels.name

    @property
    def network(self) -> Network:
        return Network(len(self.levels) * self.features + self.timed, self.width, self.depth, self.outputs)

    @property
    def rows(self) -> int:
        return cells(self.levels)

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {"grid": (self.rows, self.features), "network": (self.network.offsets[-1],)}
        return shapes | ({"detail": (cells(self.detail), self.outputs)} if self.detail else {})

    @property
    def pyramids(self) -> dict[str, Levels]:
        """The levels of those tensors that are grids."""
        return {"grid": self.levels} | ({"detail": self.detail} if self.detail else {})

    def lines(self) -> list[str]:
        features = f"{self.features} feature{'s' * (self.features > 1)}"
        return [
            f"grids: {self.levels}, {features} a level",
            *([f"upsampled on one more grid: {str(self.detail).rpartition(' to ')[2]}"] if self.detail else []),
            f"network: {self.depth} hidden layers of {self.width}" + ", with the time as an input" * self.timed,
        ]

    def to_json(self) -> dict[str, Any]:
        record = levels_to_json(self.levels)
        record |= {name: getattr(self, name) for name in ("features", "width", "depth", "outputs", "skip")}
        optional = {"timed": self.timed, "detail": self.detail and levels_to_json(self.detail)}
        return record | {name: value for name, value in optional.items() if value}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Architecture":
        sizes = {name: record[name] for name in ("features", "width", "depth", "outputs")}
        return Architecture(
            levels_from_json(record),
            **sizes,
            skip=bool(record["skip"]),
            timed=bool(record.get("timed")),
            detail=levels_from_json(record["detail"]) if "detail" in record else None,
        )


def cells(levels: Levels) -> int:
    return sum(rings.cells for rings in levels.rings)


def levels_to_json(levels: Levels) -> dict[str, Any]:
    if isinstance(levels, EquirectLevels):
        return asdict(levels)
    finest, count = levels.nsides[-1], len(levels)
    doubling = is_power_of_two(finest) and levels.nsides == nside_ladder(finest)[-count:]
    return ({"nside": finest, "levels": count} if doubling else {"nsides": levels.nsides}) | {"region": levels.region}


def levels_from_json(record: dict[str, Any]) -> Levels:
    if "shapes" in record:
        shapes = tuple((rows, columns) for rows, columns in record["shapes"])
        lats, frame = tuple(map(float, record["lats"])), Frame(*map(float, record["frame"]))
        return EquirectLevels(lats, frame, shapes, bool(record["centred"]), bool(record["thinned"]))
    region = None if record["region"] is None else Region(*record["region"])
    if "nsides" in record:
        return HealpixLevels(tuple(record["nsides"]), region)
    require_choice("Nside", record["nside"], nside_ladder(MAX_NSIDE))
    return keep_finest(HealpixLevels(nside_ladder(record["nside"]), region), record["levels"])
