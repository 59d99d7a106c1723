"""A weight that is stored in FP8, and that any other code can use as a 16-bit tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotune._errors import AutotuneError
from autotune.layers.rounding import dequantize, finish_writes, quantize, requantize, write_in_place
from autotune.runtime.handle import DTYPES
from autotune_kernels.internals import arguments_of, wrapper_tensor
from autotune_kernels.problem import GROUP, cdiv
from autotune_kernels.reference import FP8, Weight

aten = torch.ops.aten


class Encoding(NamedTuple):
    """`rounded` is false only if a 16-bit copy holds more than the FP8 values do.

    `input_scale` is a checkpoint's static activation scale, on its way to the layer that will use it.
    `stackable` marks a checkpoint's weight, which stays in FP8 when a loader stacks, joins or transposes
    experts.
    """

    k: int
    recipe: str
    rounded: bool = True
    input_scale: float | None = None
    stackable: bool = False


class Fp8Tensor(Tensor):
    """An `[N, K]` matrix in 16 bits, or a view of one, that holds FP8 values and maybe a 16-bit copy.

    It can also be a stack `[E, N, K]` of experts' matrices.

    Reading it dequantizes. Writing to it, also through a view or `.data`, quantizes again. Moves, copies
    and casts between the 16-bit types keep the FP8 values. Any other result is a plain tensor.
    """

    fp8_values: Tensor
    fp8_scale: Tensor
    high_precision: Tensor | None
    encoding: Encoding
    form: tuple[torch.dtype, torch.device, bool]
    """Its dtype, its device and whether it has a 16-bit copy, which decide a layer's choices."""
    on_assignment: Callable[[Tensor], None] | None = None
    """Takes over `tensor.data = new`, for a tensor that only stands for what a layer holds."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Accelerate rebuilds a parameter by calling its class. Use `of` to make a new one."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def of(
        cls,
        fp8: Weight,
        high_precision: Tensor | None,
        encoding: Encoding,
        dtype: torch.dtype,
        view: tuple[Any, Any, Any] | None = None,
    ) -> Fp8Tensor:
        """It shares the given tensors. `view` is a size, strides and an offset in the whole matrix."""
        shape, k = (*fp8.values.shape[:-1], encoding.k), encoding.k
        size, strides, offset = view or (shape, (shape[-2] * k, k, 1)[-len(shape) :], 0)
        device = fp8.values.device
        self: Fp8Tensor = wrapper_tensor(cls, size, strides, offset, dtype=dtype, device=device)
        self.fp8_values, self.fp8_scale, self.encoding = fp8.values, fp8.scale, encoding
        self.high_precision = None if high_precision is None else high_precision.contiguous()
        self.form = dtype, device, high_precision is not None
        return self

    @property
    def fp8(self) -> Weight:
        return Weight(self.fp8_values, self.fp8_scale)

    @property
    def stored_bytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in self.__tensor_flatten__()[0])

    def dequantize(self) -> Tensor:
        """As a plain tensor, which shares the memory of the 16-bit copy if there is one."""
        part = self._narrowed()
        return part._select(part._matrix())

    def _narrowed(self) -> Fp8Tensor:
        """The same view, of only the experts that it reaches, so that a loop pays for one at a time."""
        if self.fp8_values.dim() == 2 or self.is_whole() or not self.numel():
            return self
        each, start = self.fp8_values[0].numel(), self.storage_offset()
        last = start + sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        span = slice(start // each, last // each + 1)
        fp8 = Weight(self.fp8_values[span], self.fp8_scale[span])
        kept = None if self.high_precision is None else self.high_precision[span]
        return self.of(fp8, kept, self.encoding, self.dtype, (self.shape, self.stride(), start % each))

    def _matrix(self) -> Tensor:
        held = self.high_precision
        return dequantize(self.fp8, self.encoding.k, self.dtype) if held is None else held

    def _select(self, matrix: Tensor) -> Tensor:
        if self.is_whole():
            return matrix
        return matrix.as_strided(self.shape, self.stride(), matrix.storage_offset() + self.storage_offset())

    def is_whole(self) -> bool:
        return self.shape == self._whole_shape() and self.is_contiguous()

    def _whole_shape(self) -> tuple[int, ...]:
        return *self.fp8_values.shape[:-1], self.encoding.k

    def as_whole(self) -> Tensor:
        """A view as a matrix of its own: in FP8 if it is rows with their own scales, and otherwise plain."""
        if self.is_whole():
            return self
        if self.fp8_values.dim() == 3:
            return self.dequantize()
        k, rows_a_scale = self.encoding.k, GROUP if self.fp8_scale.dim() == 2 else 1
        first, rest = divmod(int(self.storage_offset()), k)
        if self.shape[1:] != (k,) or not self.is_contiguous() or rest or first % rows_a_scale:
            return self.dequantize()
        end = first + self.shape[0]
        scale = self.fp8_scale[first // rows_a_scale : cdiv(end, rows_a_scale)]
        kept = None if self.high_precision is None else self.high_precision[first:end].clone()
        return self.of(
            Weight(self.fp8_values[first:end].clone(), scale.clone()), kept, self.encoding, self.dtype
        )

    def _like(self, fp8: Weight, high_precision: Tensor | None, dtype: torch.dtype) -> Fp8Tensor:
        return self.of(fp8, high_precision, self.encoding, dtype, _view_of(self))

    def _quantize(self, matrix: Tensor) -> Weight:
        recipe = self.encoding.recipe
        return requantize(self.fp8, matrix, recipe) if self.encoding.rounded else quantize(matrix, recipe)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode sends composite ops here whole, such as `to`, which may give a view or a copy.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(first := args[0], cls):
            if func.is_view and func is not aten.view.dtype:
                return first._views(lambda blank: func(blank, *args[1:], **kwargs))
            if func is aten.detach_.default:
                return first
            if torch.Tag.inplace_view in func.tags:
                raise AutotuneError(f"{func} cannot reshape an FP8 weight in place: assign a new weight")
            if func is aten.record_stream.default:
                for name in first.__tensor_flatten__()[0]:
                    func(getattr(first, name), *args[1:], **kwargs)
                return None
            if first.is_whole() and (result := first._keep_fp8(func, args[1:], kwargs)) is not None:
                return result
            if first._is_transposed_stack() and (result := first._copy_transposed(func, kwargs)) is not None:
                return result
        if func in (aten.stack.default, aten.cat.default) and (stack := _joined(func, *args)) is not None:
            return stack
        return _run_dequantized(func, args, kwargs)

    def _views(self, make: Callable[[Tensor], Any]) -> Any:
        """The views that `make` takes of a tensor with no values, as views of this one."""
        blank = torch.empty(self._whole_shape(), dtype=self.dtype, device="meta")
        made = make(self._select(blank))
        with torch.inference_mode(self.is_inference()):  # a view must be of its base's kind
            views = [
                self.of(self.fp8, self.high_precision, self.encoding, self.dtype, _view_of(view))
                for view in ([made] if isinstance(made, Tensor) else made)
            ]
        return views[0] if isinstance(made, Tensor) else views

    def _keep_fp8(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Fp8Tensor | None:
        """Runs an op that copies the whole matrix on the FP8 values themselves. None for any other op."""
        if func is aten.copy_.default:
            source = args[0]
            if not (isinstance(source, Fp8Tensor) and source.is_whole() and source.shape == self.shape):
                return None
            if source.encoding.recipe != self.encoding.recipe:
                return None
            if self.high_precision is not None:
                _overwrite(self.high_precision, source.dequantize())
            write_in_place(self.fp8, source.fp8)
            return self
        dtype = kwargs.get("dtype") or self.dtype
        if func not in (aten._to_copy.default, aten.clone.default) or dtype not in DTYPES:
            return None
        uncast = {name: value for name, value in kwargs.items() if name != "dtype"}
        fp8 = Weight(func(self.fp8_values, **uncast), func(self.fp8_scale, **uncast))
        copy = self._like(fp8, None if (held := self.high_precision) is None else func(held, **kwargs), dtype)
        if type(fp8.values) is Tensor:  # and not a tracer's
            finish_writes(copy.device)
        return copy

    def _is_transposed_stack(self) -> bool:
        is_stack = self.encoding.stackable and self.dim() == self.fp8_values.dim() == 3
        return is_stack and self.high_precision is None and self.mT.is_whole()  # type: ignore[attr-defined]

    def _copy_transposed(self, func: Any, kwargs: dict[str, Any]) -> Fp8Tensor | None:
        """None for an op that is no copy, and if the scales cannot follow the values into contiguous rows."""
        if func not in (aten._to_copy.default, aten.clone.default):
            return None
        if kwargs.get("memory_format") is not torch.contiguous_format:
            return self._keep_fp8(func, (), kwargs)
        scale, (_, n, k) = self.fp8_scale, self.shape
        if self.encoding.recipe == "blockwise":
            scale = scale.mT
        elif (scale == scale[:, :1]).all():
            scale = scale[:, :1].expand(-1, n)
        else:
            return None
        fp8 = Weight(self.fp8_values.view(torch.uint8).mT.contiguous().view(FP8), scale.contiguous())
        return self.of(fp8, None, self.encoding._replace(k=k), self.dtype)._keep_fp8(func, (), kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        fits = (new.shape, new.dtype, new.device) == (self.shape, self.dtype, self.device) and self.is_whole()
        new = whole(new.detach())
        if fits and not isinstance(new, Fp8Tensor):
            kept = None if self.high_precision is None else new.clone()  # the caller may write to `new`
            new = self._like(self._quantize(new), kept, self.dtype)
            finish_writes(self.device)
        if self.on_assignment is not None:
            self.on_assignment(new)
        if fits:
            vars(self).update(vars(new))
        else:
            torch.utils.swap_tensors(self, nn.Parameter(new, self.requires_grad))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        second = [] if self.high_precision is None else ["high_precision"]
        return ["fp8_values", "fp8_scale", *second], (tuple(self.encoding), self.dtype, self.storage_offset())

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], context: Any, size: Any, strides: Any) -> Tensor:
        encoding, dtype, offset = context
        fp8 = Weight(inner["fp8_values"], inner["fp8_scale"])
        return cls.of(fp8, inner.get("high_precision"), Encoding(*encoding), dtype, (size, strides, offset))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `pickle` cannot read an FP8 tensor back, so the values are stored as bytes.
        tensors = self.fp8_values.view(torch.uint8), self.fp8_scale, self.high_precision
        is_parameter = isinstance(self, nn.Parameter)
        return unpickle, (*tensors, tuple(self.encoding), self.dtype, _view_of(self), is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().clone().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"Fp8Tensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device}, "
            f"recipe={self.encoding.recipe})"
        )


def quantized(weight: Tensor, recipe: str, keep: bool) -> Fp8Tensor:
    """With `keep`, it holds the given weight too."""
    encoding = Encoding(weight.shape[-1], recipe, rounded=not keep)
    return Fp8Tensor.of(quantize(weight, recipe), weight if keep else None, encoding, weight.dtype)


def whole(tensor: Tensor) -> Tensor:
    """The tensor, unless it is a view of an `Fp8Tensor`, which a layer cannot run."""
    return tensor.as_whole() if isinstance(tensor, Fp8Tensor) else tensor


def unpickle(
    values: Tensor,
    scale: Tensor,
    high_precision: Tensor | None,
    encoding: tuple[Any, ...],
    dtype: torch.dtype,
    view: tuple[Any, Any, Any],
    is_parameter: bool,
) -> Tensor:
    """Saved states name this function, so its place and its arguments must not change."""
    tensor = Fp8Tensor.of(Weight(values.view(FP8), scale), high_precision, Encoding(*encoding), dtype, view)
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([unpickle])


def _view_of(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(value)


def _joined(func: Any, parts: list[Any], dim: int = 0) -> Fp8Tensor | None:
    """Stacks experts' matrices, or joins such stacks row after row. None if the result cannot be in FP8."""
    if not all(isinstance(part, Fp8Tensor) and part.encoding.stackable and part.is_whole() for part in parts):
        return None
    first, stacks = parts[0], func is aten.stack.default
    if len({(part.shape, part.fp8_scale.shape, part.dtype) for part in parts}) > 1:
        return None
    blockwise, k = first.encoding.recipe == "blockwise", first.encoding.k
    if (first.dim(), dim) != ((2, 0) if stacks else (3, 1)) or (
        blockwise and not stacks and first.shape[1] % GROUP
    ):
        return None
    values = func([part.fp8_values.view(torch.uint8)[..., :k] for part in parts], dim)
    fp8 = Weight(values.view(FP8), func([part.fp8_scale for part in parts], dim))
    # A scale for a whole matrix is already repeated for each row.
    return Fp8Tensor.of(
        fp8, None, Encoding(k, "blockwise" if blockwise else "rowwise", stackable=True), first.dtype
    )


def _run_dequantized(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs any op on plain tensors, and then quantizes those that it wrote to."""
    arguments = arguments_of(func)
    writes = {given.name for given in arguments if given.alias_info and given.alias_info.is_write}
    written: list[tuple[Fp8Tensor, Fp8Tensor, Tensor, Tensor]] = []

    def plain(value: Any, name: str, alone: bool = len(writes) == 1) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item, name, alone=False) for item in value]
        if not isinstance(value, Fp8Tensor):
            return value
        if name not in writes:
            return value.dequantize()
        # Several views of one weight may be written to at once.
        tensor = value._narrowed() if alone else value
        shared = (matrix for _, other, matrix, _ in written if other.fp8_values is tensor.fp8_values)
        if (matrix := next(shared, None)) is None:
            matrix = tensor._matrix().clone()
        written.append((value, tensor, matrix, tensor._select(matrix)))
        return written[-1][3]

    result = func(
        *(plain(value, given.name) for value, given in zip(args, arguments, strict=False)),
        **{name: plain(value, name) for name, value in kwargs.items()},
    )
    for value, tensor, matrix, part in written:
        if tensor.high_precision is not None:
            _overwrite(tensor.high_precision, matrix)
        write_in_place(tensor.fp8, tensor._quantize(matrix))
        if result is part:
            result = value
    return result
