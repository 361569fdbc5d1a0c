"""PyTensor's private names, and the layout of its Scan. `tests/compat/test_pytensor.py` checks each assumption."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pytensor import config
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.utils import _parse_gufunc_signature
from pytensor.tensor.variable import TensorConstant

type CoreAxes = list[tuple[str, ...]]

_config_lock = threading.RLock()


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Stops PyTensor from recording the Python stack in each new variable, which is half of what making one costs.

    The setting is process-wide, so threads take turns, or the last to leave could restore the wrong value.
    """
    with _config_lock, config.change_flags(traceback__limit=0):
        yield


def core_axes(op: Op) -> tuple[CoreAxes, CoreAxes] | None:
    """The names of the core axes of each input and each output, if `op` has a signature like ``(m,n),(n)->(m)``."""
    signature = getattr(op, "signature", None) or getattr(op, "gufunc_signature", None)
    return _parse_gufunc_signature(signature) if signature else None


def core_node(step: Apply) -> Apply:
    """The node that a Blockwise node runs for each element of its batch, on stand-ins for its inputs."""
    return step.op._create_dummy_core_node(step.inputs)


def matrix_solve(op: SolveBase) -> SolveBase:
    """The same solve as `op`, for a matrix of right-hand sides."""
    return type(op)(**(op._props_dict() | {"b_ndim": 2}))


@dataclass(frozen=True)
class ScanLayout:
    """The order of a Scan's arguments, with PyTensor's names in brackets.

    A *state* is an array over time that the body reads at some lags and writes (mit-mot, mit-sot and sit-sot).
    A *carried* value keeps no history (untraced sit-sot), and a *series* is written but never read (nit-sot).

    - The node's inputs: the number of steps, sequences, states, carried values, each series' length, constants.
    - The node's outputs: states, series, carried values.
    - The body's inputs: sequences, each state at each of its `reads`, carried values, constants.
    - The body's outputs: each state at each of its `writes`, series, carried values, and whether to stop.
    """

    n_sequences: int
    reads: tuple[tuple[int, ...], ...]  # for each state, the times that are read, relative to the present
    writes: tuple[tuple[int, ...], ...]  # likewise
    n_overwritten: int  # so many states, the first, are updated in place at several times, as in a gradient (mit-mot)
    n_carried: int
    n_series: int
    n_constants: int
    stops_early: bool  # the body's last output says whether to stop


def scan_layout(op: Scan) -> ScanLayout:
    """The layout of a Scan's arguments."""
    info = op.info
    written_once = [(0,)] * (info.n_mit_sot + info.n_sit_sot)
    return ScanLayout(
        n_sequences=info.n_seqs,
        reads=tuple(map(tuple, info.tap_array)),
        writes=(*map(tuple, info.mit_mot_out_slices), *written_once),
        n_overwritten=info.n_mit_mot,
        n_carried=info.n_untraced_sit_sot,
        n_series=info.n_nit_sot,
        n_constants=info.n_non_seqs,
        stops_early=info.as_while,
    )


def scan_with_body(op: Scan, inputs: list[Variable], outputs: list[Variable], n_constants: int) -> Scan:
    """A Scan like `op` with another body. Its `inputs` are any sequences, the same states, and `n_constants`."""
    n_states = len(op.inner_inputs) - op.info.n_seqs - op.info.n_non_seqs
    info = replace(op.info, n_seqs=len(inputs) - n_states - n_constants, n_non_seqs=n_constants)
    return Scan(inputs, outputs, info, name=op.name)


def arrays_in_body(op: Scan) -> list[Constant]:
    """The constants of a Scan's own body that are arrays, and so may share their memory with the user's."""
    return [x for x in ancestors(op.inner_outputs) if isinstance(x, TensorConstant) and x.ndim]


class UnsharedConstant(TensorConstant):
    """PyTensor gives the bodies of all Scans one object for equal constants. This is equal to no other."""

    def signature(self) -> int:
        return id(self)


def initial_states(buffer: Variable) -> Variable:
    """A state's values before the first step. `pytensor.scan` passes them as ``empty[:depth].set(initial)``."""
    return buffer.owner.inputs[1]


def whole_sequence(sequence: Variable) -> Variable:
    """One of a Scan's sequences, before `pytensor.scan` cut it to the number of steps."""
    return sequence.owner.inputs[0]
