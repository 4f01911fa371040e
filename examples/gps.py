"""Find the GPS satellites in a capture of the L1 band, or in one that this makes up.

python examples/gps.py [CAPTURE --format cf32 --rate 4e6] [--if 0]

Each satellite repeats its own code every millisecond, shifted in frequency by its motion. So the
bank has each code at each shift, and a satellite shows as one score far above the others'.
"""

import argparse

import numpy as np

import gpugrid

CHIPS, CHIP_RATE_HZ = 1023, 1.023e6
SHIFTS_HZ = np.arange(-10_000, 10_001, 250)
# By how many chips each of the satellites 1 to 32 delays its second shift register (IS-GPS-200).
DELAYS = [5, 6, 7, 8, 17, 18, 139, 140, 141, 251, 252, 254, 255, 256, 257, 258, 469, 470, 471, 472]
DELAYS += [473, 474, 509, 512, 513, 514, 515, 516, 859, 860, 861, 862]
MADE_UP = {7: (1500, 1234), 19: (-3250, 77), 24: (6000, 2500)}  # satellite: shift, first sample


def shift_register(taps):
    state, bits = [1] * 10, []
    for _ in range(CHIPS):
        bits.append(state[-1])
        state = [sum(state[tap - 1] for tap in taps) % 2, *state[:-1]]
    return np.array(bits)


def codes(rate_hz):
    """One millisecond of each satellite's C/A code, as ±1."""
    first, second = shift_register([3, 10]), shift_register([2, 3, 6, 8, 9, 10])
    chips = np.array([1 - 2 * (first ^ np.roll(second, delay)) for delay in DELAYS], np.int8)
    return chips[:, (np.arange(round(rate_hz / 1000)) * CHIP_RATE_HZ / rate_hz).astype(int) % CHIPS]


def carriers(frequencies_hz, samples, rate_hz):
    turns = np.outer(frequencies_hz, np.arange(samples)) / rate_hz
    return np.exp(2j * np.pi * turns).astype(np.complex64)


def make_up(rate_hz, milliseconds):
    """Three satellites, each 17 dB below the noise."""
    repeated = np.tile(codes(rate_hz), milliseconds)
    samples = repeated.shape[1]
    capture = np.random.default_rng(0).standard_normal(2 * samples, np.float32).view(np.complex64)
    for satellite, (shift_hz, start) in MADE_UP.items():
        code = np.roll(repeated[satellite - 1], start)
        capture += 0.2 * code * carriers([shift_hz], samples, rate_hz)[0]
    return capture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capture", nargs="?", help="a recording; by default a made-up one")
    parser.add_argument("--format", help="of raw samples, such as cf32 or ci8")
    parser.add_argument("--rate", type=float, help="samples a second, unless the file says")
    parser.add_argument("--if", dest="if_hz", type=float, default=0, help="where L1 lies, in Hz")
    parser.add_argument("--milliseconds", type=int, default=4, help="how much of it to search")
    given = parser.parse_args()
    if given.capture:
        span = f"{given.milliseconds}ms"
        signal = gpugrid.read(given.capture, format=given.format, rate=given.rate, duration=span)
        samples, rate_hz = signal.samples, signal.rate
    else:
        rate_hz = given.rate or 4e6
        samples = make_up(rate_hz, given.milliseconds)

    code = codes(rate_hz)
    length = code.shape[1]
    bank = code[:, None] * carriers(given.if_hz + SHIFTS_HZ, length, rate_hz)
    with gpugrid.Grid() as grid:
        best = grid.correlate(samples, bank.reshape(-1, length), normalize="template")

    best = best.reshape(len(DELAYS), len(SHIFTS_HZ))
    noise = np.median(best["score"])  # most of the bank matches nothing
    print("satellite  shift (Hz)  code starts at  score / noise")
    for satellite, row in enumerate(best, 1):
        top = row["score"].argmax()
        if (ratio := row["score"][top] / noise) > 1.75:
            print(f"{satellite:9}{SHIFTS_HZ[top]:12}{row['offset'][top] % length:16}{ratio:15.1f}")


if __name__ == "__main__":
    try:
        main()
    except gpugrid.GridError as error:
        raise SystemExit(str(error)) from None
