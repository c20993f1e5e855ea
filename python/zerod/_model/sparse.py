"""A sparse buffer as the dense tensors that it is made of, since a job holds only those."""

from collections.abc import Callable, Mapping, Sequence

import torch

_Getter = Callable[[torch.Tensor], torch.Tensor]
_BY_ROWS: dict[str, _Getter] = {
    "crow_indices": torch.Tensor.crow_indices,
    "col_indices": torch.Tensor.col_indices,
    "values": torch.Tensor.values,
}
_BY_COLUMNS: dict[str, _Getter] = {
    "ccol_indices": torch.Tensor.ccol_indices,
    "row_indices": torch.Tensor.row_indices,
    "values": torch.Tensor.values,
}
# By layout and name. A component shares the sparse tensor's memory.
COMPONENTS: dict[torch.layout, dict[str, _Getter]] = {
    torch.sparse_coo: {"indices": torch.Tensor._indices, "values": torch.Tensor._values},
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def component_of(tensor: torch.Tensor, name: str) -> torch.Tensor | None:
    getter = COMPONENTS.get(tensor.layout, {}).get(name)
    return None if getter is None else getter(tensor).detach()


def dense_parts(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """Returns the components under their names in a job, or a dense tensor as it is."""
    getters = COMPONENTS.get(tensor.layout, {}).items()
    return [(f"{name}.{each}", get(tensor).detach()) for each, get in getters] or [(name, tensor)]


def zeros_with(tensor: torch.Tensor, shapes: Mapping[str, Sequence[int]]) -> torch.Tensor | None:
    """Returns a tensor like this one whose components have these shapes, if it is of COO layout."""
    if shapes.keys() != COMPONENTS[torch.sparse_coo].keys() or not tensor.is_sparse:
        return None
    return torch.sparse_coo_tensor(
        tensor._indices().new_zeros(shapes["indices"]),
        tensor._values().new_zeros(shapes["values"]),
        tensor.shape,
        check_invariants=False,
        is_coalesced=tensor.is_coalesced(),
    )


def review_order(tensor: torch.Tensor) -> None:
    """Call it when a COO tensor has got other indices, which need not be sorted and unique."""
    if tensor.is_coalesced():
        indices = tensor._indices()
        tensor._coalesced_(
            torch.equal(tensor.clone()._coalesced_(False).coalesce().indices(), indices)
        )
