"""The synthetic experiments of the papers. Each module has `run(seed)`, a table, and `draw(table)`, its figure."""

STUDIES = {
    "ridge": "ridge regression under a rotating truth (Zou et al., Section 5.1, Figures 2 and 7)",
    "spurious": "three bounds on spurious features (Section 5.3, Figures 4 and 9)",
    "diagonal": "sharpness and robustness of a diagonal network (Example 3.7)",
    "random_features": "measured robustness against Theorem 3.4 (equation 5)",
    "rsc": "the loss gap under SGD against Corollary 2 (Huang et al.)",
}
