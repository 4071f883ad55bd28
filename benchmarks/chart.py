"""Draw docs/offline.svg from the offline table in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
_ROW = re.compile(
    r"^\| (?:`([\w-]+)`.*? )?\| ([\d.]+B) \| ([\d,.]+) \| ([\d,.]+) \| [\d.]+x \| ([\d,.]+) \|$", re.M
)


def main() -> None:
    labels, ours, peer, workload = [], [], [], ""
    for name, model, *cells in _ROW.findall((DOCS / "benchmarks.md").read_text()):
        workload = name or workload
        *figures, roofline = (float(cell.replace(",", "")) for cell in cells)
        shares = [
            roofline / figure if workload.startswith("ttft") else figure / roofline for figure in figures
        ]
        labels.append(f"{workload}, {model}")
        ours.append(100 * shares[0])
        peer.append(100 * shares[1])

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "minisgl"})
    figure, axes = plt.subplots(figsize=(7, 6), layout="constrained")
    for shift, shares, label, colour in (
        (-0.2, ours, "minisgl", "#1f6fb2"),
        (0.2, peer, "mini-SGLang", "#b5b5b5"),
    ):
        axes.barh([row + shift for row in range(len(labels))], shares, 0.4, label=label, color=colour)
    axes.axvline(100, color="black", linestyle="--", label="Roofline")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_xlabel("Speed on an H100, as a percentage of the roofline")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "offline.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
