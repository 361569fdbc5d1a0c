"""New groups for random effects that were declared one by one, and stacked."""

from collections.abc import Sequence
from dataclasses import replace

from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import MakeVector

from mapfit.errors import ModelError, listing
from mapfit.graph.rewrite import copy_graph, copy_node
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter, TransformGraphs


def with_longer_stack(problem: Problem, stack: Variable, needed: int) -> Problem:
    """The problem in which a `stack` of its terms has so many elements. Each new one has an effect like the others'."""
    structure, last = problem.structure, _last_of_a_kind(problem, stack)
    [term] = [x for x in structure.terms if x.name == last.name]
    rv, length = structure.named[last.name], len(stack.owner.inputs)
    parameters, terms, rvs = [], [], {}
    for number in range(length, needed):
        name = f"{last.name} for group {number}"
        own = {x: x.type(name=name) for x in (last.value, *(last.maps or ())[:1])}
        maps = last.maps and TransformGraphs(*copy_graph(last.maps, own))
        parameters.append(replace(last, name=name, value=own[last.value], maps=maps))
        terms.append(replace(term, name=name, graph=copy_graph([term.graph], own)[0]))
        rvs[name] = copy_node(rv.owner, rv.owner.inputs)[rv.index]
    graphs = _lengthened([x.graph for x in structure.terms], length, last.value, [p.value for p in parameters])
    named = dict(
        zip(structure.named, _lengthened([*structure.named.values()], length, rv, [*rvs.values()]), strict=True)
    )
    copies = dict(zip(structure.named.values(), named.values(), strict=True))
    values = {copies[x]: value for x, value in structure.values.items()} | {rvs[p.name]: p.value for p in parameters}
    after = structure.parameters.index(last) + 1
    structure = replace(
        structure,
        named=named | rvs,
        values=values,
        parameters=(*structure.parameters[:after], *parameters, *structure.parameters[after:]),
        terms=(*terms, *(replace(x, graph=graph) for x, graph in zip(structure.terms, graphs, strict=True))),
    )
    return replace(
        problem, structure=structure, random=tuple(p.name for p in structure.parameters_named([*problem.random, *rvs]))
    )


def _last_of_a_kind(problem: Problem, stack: Variable) -> Parameter:
    """The effect of the stack's last element, if the elements differ only in an effect each, of one distribution."""
    densities = {term.name: term.graph for term in problem.structure.terms}
    effects = problem.structure.parameters_named(problem.random)
    reached = [set(ancestors([x])) for x in stack.owner.inputs]
    unshared = [p for p in effects if not all(p.value in x for x in reached)]
    owns = [[p for p in unshared if p.value in x] for x in reached]
    if all(len(own) == 1 and own[0].name in densities for own in owns):
        forms = [([x, densities[p.name]], [p.value]) for x, [p] in zip(stack.owner.inputs, owns, strict=True)]
        if all(equal_computations(graphs, forms[0][0], value, forms[0][1]) for graphs, value in forms):
            return owns[-1][0]
    raise ModelError(
        f"The new data have a new group, and the old ones' effects {listing(p.name for own in owns for p in own)} were "
        "declared one by one and not all alike, so the new one's distribution is unknown. Declare them as one vector."
    )


def _lengthened(graphs: list[Variable], length: int, last: Variable, new: Sequence[Variable]) -> list[Variable]:
    """The graphs, in which each stack of that length that ends on a function of `last` goes on with that of `new`."""
    replacements: dict[Variable, Variable] = {}
    for step in toposort(graphs):
        if isinstance(step.op, MakeVector) and len(step.inputs) == length and last in ancestors(step.inputs[-1:]):
            # What the stack is made of stays as it is, so that the rest of the graphs go on sharing it.
            kept = {x: x for x in ancestors(step.inputs)}
            before = {x: x for x in kept if last not in ancestors([x])}
            further = [copy_graph(step.inputs[-1:], before | {last: x})[0] for x in new]
            replacements |= kept | {step.out: copy_node(step, [*step.inputs, *further])[0]}
    return copy_graph(graphs, replacements)
