"""Times each rule's mixed-precision step beside the best loop that only moves memory.

The method is that of optimizer_step.py. A rule whose arithmetic is not the limit comes near 100%.
"""

from optimizer_step import BYTES_PER_PARAMETER, Zerod, make_workload, parse_arguments
from optimizer_step_peers import MODES

# A slot is 4 bytes loaded and 4 stored. LAMB first reads the sum, the master and both slots.
BYTES = {
    "AdamW": BYTES_PER_PARAMETER,
    "Lion": BYTES_PER_PARAMETER - 8,
    "Adagrad": BYTES_PER_PARAMETER - 8,
    "LAMB": BYTES_PER_PARAMETER + 14,
}


def main() -> None:
    args = parse_arguments(__doc__)
    workload = make_workload(args.parameters)
    print(f"{args.parameters:,} parameters, {args.threads} threads")
    print(f"{'':10}{'step, ms':>10}{'bytes':>8}{'GB/s':>8}{'of the best loop':>18}")
    for rule, size_bytes in BYTES.items():
        zerod = Zerod(args.binary, workload, args.threads, rule=rule)
        for _ in range(1 + args.rounds):
            for _ in MODES:
                zerod.step()
            zerod.measure_bandwidth()
        result, bandwidth = zerod.finish()
        if not result.master.isfinite().all():
            raise SystemExit(f"{rule} made weights that are not finite")
        rate = size_bytes * args.parameters / result.step_s
        share = rate / max(bandwidth.values())
        print(f"{rule:10}{result.step_s * 1e3:10.1f}{size_bytes:8}{rate / 1e9:8.1f}{share:18.0%}")


if __name__ == "__main__":
    main()
