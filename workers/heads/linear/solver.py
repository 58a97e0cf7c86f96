"""The two loops of training: solving on a few rows, and mining for the rows that matter.

Both take a block of labels. `x` is the `parts` of the rows. A *working set*
is (starts, rows, duals): each label's positive rows and then the negatives found so far, with
their dual variables.
"""

import numpy as np

from labelfleet.workers.heads.linear.compiling import compiled

Arrays = tuple[np.ndarray, ...]
MOST_EPOCHS = 200
BINS, BINS_A_UNIT = 256, 64  # of the histogram that finds the hardest negatives


@compiled(inline="always")
def _dot(x: Arrays, row: int, weights: np.ndarray) -> np.float32:
    starts, features, values = x
    start, stop, total = starts[row], starts[row + 1], np.float32(0)
    if stop - start == len(weights):  # a full row needs no indices, and so is vectorized
        for feature in range(stop - start):
            total += values[start + feature] * weights[feature]
    else:
        for entry in range(start, stop):
            total += values[entry] * weights[features[entry]]
    return total


@compiled(inline="always")
def _add(x: Arrays, row: int, factor: np.float32, weights: np.ndarray) -> None:
    starts, features, values = x
    start, stop = starts[row], starts[row + 1]
    if stop - start == len(weights):
        for feature in range(stop - start):
            weights[feature] += factor * values[start + feature]
    else:
        for entry in range(start, stop):
            weights[features[entry]] += factor * values[entry]


@compiled()
def solve(
    x: Arrays,
    squared_lengths: np.ndarray,
    working: Arrays,
    positives: np.ndarray,
    settings: tuple[float, float, float, float, float],
    seed: int,
    weights: np.ndarray,
) -> Arrays:
    """Dual coordinate descent on the squared hinge (Hsieh et al., 2008), which updates the duals.

    `positives` counts each label's positive rows, and `weights` is (features,) of zeros to work in.
    Gives the starts, features and values of each label's weights, and the biases.
    """
    cost, prior_bias, bias_rate, tolerance, smallest = settings
    starts, rows, duals = working
    labels, ridge, room = len(positives), 0.5 / cost, 0
    for label in range(labels):
        entries = 0
        for row in rows[starts[label] : starts[label + 1]]:
            entries += len(x[1][x[0][row] : x[0][row + 1]])
        room += min(entries, len(weights))
    ends, biases = np.zeros(labels + 1, np.int64), np.zeros(labels, np.float32)
    features, values, count = np.empty(room + 1, np.int32), np.empty(room + 1, np.float32), 0
    order = np.empty(len(rows), np.int64)
    for label in range(labels):
        start, stop, bias = starts[label], starts[label + 1], prior_bias
        first_negative, active, state = start + positives[label], stop - start, np.uint64(seed)
        for place in range(start, stop):
            order[place - start] = place
            if duals[place] > 0:
                signed = duals[place] if place < first_negative else -duals[place]
                _add(x, rows[place], signed, weights)
                bias += bias_rate * signed
        shrinks_above = np.inf
        for _ in range(MOST_EPOCHS):
            for turn in range(active - 1, 0, -1):
                state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                other = ((state >> np.uint64(32)) * np.uint64(turn + 1)) >> np.uint64(32)
                order[turn], order[other] = order[other], order[turn]
            worst, kept = 0.0, 0
            for turn in range(active):
                place = order[turn]
                sign, dual = 1.0 if place < first_negative else -1.0, duals[place]
                gradient = sign * (_dot(x, rows[place], weights) + bias) - 1 + ridge * dual
                if dual > 0 or gradient < shrinks_above:
                    order[kept] = place
                    kept += 1
                if dual > 0 or gradient < 0:
                    worst = max(worst, abs(gradient))
                    curvature = squared_lengths[rows[place]] + bias_rate + ridge
                    duals[place] = max(dual - gradient / curvature, 0)
                    step = sign * (duals[place] - dual)
                    _add(x, rows[place], np.float32(step), weights)
                    bias += bias_rate * step
            active, shrinks_above = kept, worst / 2
            if worst < tolerance:
                break
        for row in rows[start:stop]:
            for feature in x[1][x[0][row] : x[0][row + 1]]:
                features[count], values[count] = feature, weights[feature]
                count += abs(weights[feature]) > smallest
                weights[feature] = 0
            if x[0][row + 1] - x[0][row] == len(weights):
                break
        ends[label + 1], biases[label] = count, bias if positives[label] else -np.inf
    return ends, features[:count].copy(), values[:count].copy(), biases


@compiled(inline="always")
def _violations(
    x: Arrays, candidates: np.ndarray, solution: Arrays, floor: float, scratch: Arrays
) -> np.ndarray:
    """Lists in `scratch` each label's rows that score above `floor`, and gives their numbers.

    The weights are laid out by feature, so that one pass over the rows scores all the labels.
    """
    starts, features, values = x
    ends, own_features, own_values, biases = solution
    slots, _, found, heights = scratch
    labels, used = len(biases), 1
    lanes = (labels + 15) // 16 * 16
    for feature in own_features:
        if not slots[feature]:
            slots[feature] = used
            used += 1
    table, base = np.zeros((used, lanes), np.float32), np.zeros(lanes, np.float32)
    for label in range(labels):
        base[label] = biases[label] - floor
        for weight in range(ends[label], ends[label + 1]):
            table[slots[own_features[weight]], label] = own_values[weight]
    sums, counts = np.empty(lanes, np.float32), np.zeros(labels, np.int64)
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    for row in candidates:
        entry, stop = starts[row], starts[row + 1]
        for lane in range(lanes):
            sums[lane] = base[lane]
        while entry + four <= stop:  # four at a time, to load and store `sums` less often
            a, b = slots[features[entry]], slots[features[entry + one]]
            c, d = slots[features[entry + two]], slots[features[entry + three]]
            p, q, r, s = (
                values[entry],
                values[entry + one],
                values[entry + two],
                values[entry + three],
            )
            for lane in range(lanes):
                sums[lane] += (
                    p * table[a, lane]
                    + q * table[b, lane]
                    + r * table[c, lane]
                    + s * table[d, lane]
                )
            entry += four
        for last in range(entry, stop):
            a, p = slots[features[last]], values[last]
            for lane in range(lanes):
                sums[lane] += p * table[a, lane]
        for label in range(labels):
            if sums[label] > 0:
                found[label, counts[label]] = row
                heights[label, counts[label]] = min(sums[label] * BINS_A_UNIT, BINS - 1)
                counts[label] += 1
    for feature in own_features:
        slots[feature] = 0
    return counts


@compiled()
def mine(
    x: Arrays,
    candidates: np.ndarray,
    solution: Arrays,
    floor: float,
    most: np.ndarray,
    working: Arrays,
    positives: Arrays,
    blanks: Arrays,
    scratch: Arrays,
) -> Arrays:
    """The next working set: `positives`, the negatives that count, and the hardest new ones.

    A label gains its `most` highest rows among the `candidates` that score above `floor`.
    `positives` and `blanks` are the starts and rows of each label's. `scratch` holds zeros for each
    feature and row, and two (labels, rows) arrays.
    """
    counts = _violations(x, candidates, solution, floor, scratch)
    starts, rows, duals = working
    _, taken, found, heights = scratch
    room = len(rows) + len(positives[1]) + counts.sum()
    ends, new_rows = np.zeros(len(starts), np.int64), np.empty(room, np.uint32)
    new_duals, size = np.zeros(room, np.float32), 0
    for label in range(len(counts)):
        blank = blanks[1][blanks[0][label] : blanks[0][label + 1]]
        for row in blank:
            taken[row] = -1
        for row in positives[1][positives[0][label] : positives[0][label + 1]]:
            new_rows[size], taken[row] = row, size + 1
            size += 1
        for place in range(starts[label], starts[label + 1]):
            row = rows[place]
            if taken[row]:
                new_duals[taken[row] - 1] = duals[place]
            elif duals[place] > 0:
                new_rows[size], new_duals[size], taken[row] = row, duals[place], size + 1
                size += 1
        histogram = np.zeros(BINS, np.int64)
        for hit in range(counts[label]):
            histogram[heights[label, hit]] += not taken[found[label, hit]]
        lowest, left = BINS - 1, most[label]
        while lowest and histogram[lowest] < left:
            left -= histogram[lowest]
            lowest -= 1
        for hit in range(counts[label]):
            row, height = found[label, hit], heights[label, hit]
            if not taken[row] and (height > lowest or (height == lowest and left > 0)):
                left -= height == lowest
                new_rows[size] = row
                size += 1
        ends[label + 1] = size
        for row in blank:
            taken[row] = 0
        for row in new_rows[ends[label] : size]:
            taken[row] = 0
    return ends, new_rows[:size], new_duals[:size]
