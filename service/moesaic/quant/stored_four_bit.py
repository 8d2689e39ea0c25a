"""The layouts in which checkpoints store 4-bit weights. Each is decoded to the same `Codes`."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.quantization import SHORTEST_GROUP, FourBitScheme, Quantization, int4
from moesaic.kernels.reference.four_bit import MIDDLE_CODE, SCALE_TYPES, Codes, pack, unpack
from moesaic.quant.interface import Index, Region, Shape, TensorFiles, beside
from moesaic.quant.plain import FLOAT_TYPES

Layout = dict[str, tuple[Shape, Collection[str]]]  # the shape and the types of each tensor
_INT4_SCALES = ("F16", "BF16", "F32")
_ONE_IN_EACH_NIBBLE = 0x11111111
_SYMMETRIC_ZEROS = ([MIDDLE_CODE - 1], [MIDDLE_CODE])  # as each version of GPTQ stores them


class StoredFourBit(ABC):
    """A checkpoint's 4-bit weight, and the tensors beside it."""

    UNREAD: tuple[str, ...] = ()  # suffixes of the tensors that it may have, and does not need

    def __init__(
        self, files: TensorFiles, name: str, shape: Shape, scheme: FourBitScheme, how: Quantization
    ) -> None:
        self.files, self.name, self.shape, self.scheme, self.how = files, name, shape, scheme, how
        self.stack, (self.rows, self.columns) = shape[:-2], shape[-2:]
        self.group = scheme.group or self.columns
        self.groups = -(-self.columns // self.group)

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def read_codes(self, part: Region, device: torch.device) -> Codes:
        """Return a part's codes, with the scales of the groups that its columns lie in."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.layout(), *(beside(self.name, suffix) for suffix in self.UNREAD))

    def check(self) -> None:
        kind = f"The tensor {self.name} is {self.scheme.name}"
        if self.columns % SHORTEST_GROUP:
            raise StartupError(
                f"{kind}, but its {self.columns} columns are no multiple of {SHORTEST_GROUP}."
            )
        for name, (shape, dtypes) in self.layout().items():
            if name not in self.files.names:
                raise StartupError(f"{kind}, but {name} is missing.")
            self.files.require(name, shape, dtypes)

    @cached_property
    def scattered(self) -> Tensor | None:
        """Each column's group, if a group's columns are not neighbours. That is act-order."""
        return None

    def read(self, index: Index, device: torch.device) -> Tensor:
        part, columns = Region.of(index, self.shape), range(self.columns)
        codes = self.read_codes(part._replace(columns=columns), device)
        if self.scattered is None:
            codes = codes.regrouped(columns, self.group, SHORTEST_GROUP)
        else:
            codes = codes.groups(self.scattered.to(device))
        return codes.floats(self.scheme.codebook)[..., part.slices[-1]]

    def _has(self, suffix: str) -> bool:
        return beside(self.name, suffix) in self.files.names

    def _either(self, *suffixes: str) -> str:
        """Name the first of these tensors that is there, or else the first."""
        return beside(self.name, next(filter(self._has, suffixes), suffixes[0]))

    def _groups(self, part: Region) -> slice:
        return _runs(part.columns, self.group)


class StoredFp4(StoredFourBit):
    """MXFP4 and NVFP4. All publishers pack them alike, and differ in names."""

    UNREAD = ("input_scale", "input_global_scale", "weight_shape")

    @cached_property
    def _scales(self) -> str:
        if self._in_blocks:
            return beside(self.name, "scales")
        return self._either("weight_scale", "scale", "weight_scale_inv", "scale_inv")

    @cached_property
    def _tensor_scale(self) -> str:
        suffixes = ("weight_scale_2", "weight_global_scale")
        return self._either(*suffixes[:: -1 if self.how.method == "compressed-tensors" else 1])

    @cached_property
    def _in_blocks(self) -> bool:
        """Whether each group's bytes have a dimension of their own, as in gpt-oss."""
        return self.name.endswith("_blocks")

    def layout(self) -> Layout:
        row = (self.groups, self.group // 2) if self._in_blocks else (self.columns // 2,)
        layout: Layout = {
            self.name: ((*self.shape[:-1], *row), ("U8", "I8")),
            self._scales: ((*self.shape[:-1], self.groups), (self.scheme.scale_type, "U8")),
        }
        if self.scheme.row_scales:
            name, shapes = self._tensor_scale, [(*self.stack, *[1] * ones) for ones in range(3)]
            stored = self.files.shape(name) if name in self.files.names else None
            layout[name] = (stored if stored in shapes else shapes[0], FLOAT_TYPES)
        return layout

    def read_codes(self, part: Region, device: torch.device) -> Codes:
        rows, groups, row_scales = part.slices[:-1], self._groups(part), None
        if self._in_blocks:
            first = part.columns.start % self.group // 2
            pairs = self.files.read(self.name, (*rows, groups)).flatten(-2)
            pairs = pairs[..., first : first + len(part.columns) // 2]
        else:
            pairs = self.files.read(self.name, (*rows, _runs(part.columns, 2)))
        scales = self.files.read(self._scales, (*rows, groups)).to(device)
        if self.scheme.row_scales:
            scale = self.files.read(self._tensor_scale, part.stack).to(device).float()
            if self._tensor_scale.endswith("global_scale"):
                scale = 1 / scale
            row_scales = scale.reshape(*pairs.shape[:-2], 1).expand(pairs.shape[:-1])
        scales = scales.view(SCALE_TYPES[self.scheme.scale_type])
        return Codes(pairs.to(device).view(torch.uint8), scales, None, row_scales)


class _StoredInt4(StoredFourBit):
    SCALES: str
    ORDER: str  # the suffix of the tensor that gives each column's group

    def __init__(
        self, files: TensorFiles, name: str, shape: Shape, scheme: FourBitScheme, how: Quantization
    ) -> None:
        super().__init__(files, name, shape, scheme, how)
        self._scales = beside(name, self.SCALES)
        if (stored := files.dtype(self._scales)) in _INT4_SCALES:
            self.scheme = int4(scheme.group, zero_points=scheme.zero_points, scale_type=stored)

    @property
    def names(self) -> tuple[str, ...]:
        return (*super().names, beside(self.name, self.ORDER))

    @cached_property
    def scattered(self) -> Tensor | None:
        name = beside(self.name, self.ORDER)
        if not self._has(self.ORDER):
            if self.how.act_order and self.groups > 1:
                raise StartupError(f"The weights are in act-order, but {name} is missing.")
            return None
        self.files.require(name, (*self.stack, self.columns), ("I32", "I64"))
        # One expert speaks for all, unless the config gives cause for doubt.
        groups = self.files.read(name, () if self.how.act_order else (0,) * len(self.stack))
        groups = groups.cpu().long()
        if (groups == torch.arange(self.columns) // self.group).all() or (groups == -1).all():
            return None
        if groups.min() < 0 or groups.max() >= self.groups:
            raise StartupError(f"The tensor {name} names other groups than the {self.groups} here.")
        return groups

    def check(self) -> None:
        super().check()
        _ = self.scattered  # read now, so that loading need not wait for the device


class StoredPackedInt4(_StoredInt4):
    """compressed-tensors: words along each row. Zero points are in words across the rows."""

    SCALES, ORDER = "weight_scale", "weight_g_idx"
    UNREAD = ("weight_shape", "input_scale", "input_zero_point")

    def __init__(
        self, files: TensorFiles, name: str, shape: Shape, scheme: FourBitScheme, how: Quantization
    ) -> None:
        self._zeros = beside(name, "weight_zero_point")
        self._bare_zeros = files.dtype(self._zeros) == "I8"  # early releases did not pack them
        if self._zeros in files.names:
            scheme = replace(scheme, zero_points=True)
        super().__init__(files, name, shape, scheme, how)

    def layout(self) -> Layout:
        by_group = (*self.shape[:-1], self.groups)
        layout: Layout = {
            self.name: ((*self.shape[:-1], self.columns // 8), ("I32",)),
            self._scales: (by_group, _INT4_SCALES),
        }
        if self.scheme.zero_points:
            packed = (*self.stack, -(-self.rows // 8), self.groups), ("I32",)
            layout[self._zeros] = (by_group, ("I8",)) if self._bare_zeros else packed
        return layout

    def read_codes(self, part: Region, device: torch.device) -> Codes:
        rows, groups, zeros = part.slices[:-1], self._groups(part), None
        words = self.files.read(self.name, (*rows, _runs(part.columns, 8))).to(device)
        scales = self.files.read(self._scales, (*rows, groups)).to(device)
        if self._bare_zeros:
            zeros = (self.files.read(self._zeros, (*rows, groups)).to(device) + MIDDLE_CODE).byte()
        elif self.scheme.zero_points:
            packed = self.files.read(self._zeros, (*part.stack, _runs(part.rows, 8), groups))
            zeros = _by_row(_nibbles(packed.to(device).mT), part.rows)
        return Codes(words.view(torch.uint8), scales, zeros, None)


class _StoredTransposed(_StoredInt4):
    """What AWQ and GPTQ share: each tensor has the matrix's rows as its last dimension."""

    SCALES, ORDER = "scales", "g_idx"

    @abstractmethod
    def _words(self) -> Shape:
        """Return the shape of one matrix's codes."""

    def layout(self) -> Layout:
        return {
            self.name: ((*self.stack, *self._words()), ("I32",)),
            self._scales: ((*self.stack, self.groups, self.rows), _INT4_SCALES),
            beside(self.name, "qzeros"): ((*self.stack, self.groups, self._zero_words()), ("I32",)),
        }

    def _zero_words(self) -> int:
        """Return how many words hold a group's zero points."""
        return -(-self.rows // 8)

    def _read_scales(self, part: Region, device: torch.device) -> Tensor:
        index = (*part.stack, self._groups(part), part.slices[-2])
        return self.files.read(self._scales, index).to(device).mT

    def _read_zero_words(self, part: Region, device: torch.device) -> Tensor:
        index = (*part.stack, self._groups(part), _runs(part.rows, 8))
        return self.files.read(beside(self.name, "qzeros"), index).to(device)


class StoredAwq(_StoredTransposed):
    """A word holds eight rows of one column: first the even ones, then the odd."""

    def _words(self) -> Shape:
        return self.columns, -(-self.rows // 8)

    def read_codes(self, part: Region, device: torch.device) -> Codes:
        def by_row(words: Tensor) -> Tensor:
            return _by_row(_nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3), part.rows)

        words = self.files.read(self.name, (*part.stack, part.slices[-1], _runs(part.rows, 8)))
        pairs, zeros = pack(by_row(words.to(device))), by_row(self._read_zero_words(part, device))
        return Codes(pairs.contiguous(), self._read_scales(part, device), zeros, None)


class StoredGptq(_StoredTransposed):
    """A word holds eight columns of one row."""

    def _words(self) -> Shape:
        return self.columns // 8, self.rows

    def _zero_words(self) -> int:
        """GPTQ's tools pack only whole runs of 32 rows. Symmetric weights can do without more."""
        name, short = beside(self.name, "qzeros"), self.rows // 32 * 4
        cut_short = name in self.files.names and self.files.shape(name)[-1:] == (short,)
        return short if cut_short and not self.scheme.zero_points else super()._zero_words()

    def check(self) -> None:
        super().check()
        if self.scheme.zero_points or not self._zero_words():
            return
        first_group = Region((0,) * len(self.stack), range(self.rows), range(1))
        words = self._read_zero_words(first_group, torch.device("cpu"))
        # Either version will do. Qwen3.5's releases have the second's, and do not say so.
        if _by_row(_nibbles(words), first_group.rows).unique().tolist() not in _SYMMETRIC_ZEROS:
            raise StartupError(
                f"The zero points in {beside(self.name, 'qzeros')} are not symmetric, as sym says. "
                "Check sym in the model's quantisation config."
            )

    def read_codes(self, part: Region, device: torch.device) -> Codes:
        words = self.files.read(self.name, (*part.stack, _runs(part.columns, 8), part.slices[-2]))
        zeros = self._read_zeros(part, device) if self.scheme.zero_points else None
        return Codes(_bytes(words.to(device).mT), self._read_scales(part, device), zeros, None)

    def _read_zeros(self, part: Region, device: torch.device) -> Tensor:
        words = self._read_zero_words(part, device)
        if self.how.lowered_zero_points:  # as whole words, so a 0 borrowed from its neighbour
            words = words + _ONE_IN_EACH_NIBBLE
        return _by_row(_nibbles(words), part.rows)


def _runs(span: range, length: int) -> slice:
    """Return the runs of this length that some rows, or some columns, lie in."""
    return slice(span.start // length, -(-span.stop // length))


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    return unpack(_bytes(words))


def _by_row(nibbles: Tensor, rows: range) -> Tensor:
    """Transpose the nibbles of the words that hold some rows, and drop those of other rows."""
    return nibbles[..., rows.start % 8 : rows.start % 8 + len(rows)].mT
