"""The values printed in Tiana et al. (2004), which are used only for comparison.

They are strings, so that their printed precision is preserved.
"""

# T_evol: the RMSDs of boltzmann, neighbors and loops
TABLE_1 = {
    15: ("15.9", "7.0", "7.2"),
    20: ("17.7", "5.0", "5.3"),
    30: ("20.2", "5.1", "3.3"),
    50: ("15.2", "1.9", "2.6"),
    80: ("14.0", "1.7", "2.6"),
}

# T_evol: the slope, RMSD and RMSD over ε < 0 of boltzmann, then the same two RMSDs of neighbors
TABLE_2 = {
    15: ("1.7", "11.9", "8.8", "11.9", "5.2"),
    20: ("2.3", "11.4", "8.6", "9.2", "4.7"),
    30: ("2.3", "9.9", "8.3", "6.4", "2.2"),
    50: ("2.7", "10.4", "8.4", "5.1", "1.8"),
    80: ("2.9", "11.5", "8.7", "3.8", "1.5"),
}

# T_evol: (r, slope)
FIGURE_1 = {80: ("0.92", "1.10"), 30: ("0.86", "1.10"), 20: ("0.88", "1.02")}
FIGURE_3 = {80: ("0.987", "0.99"), 30: ("0.988", "1.04"), 20: ("0.998", "0.99")}

# Estimator: (r, r over ε < 0)
FIGURE_4 = {
    "boltzmann": ("0.98", "0.987"),
    "neighbors": ("0.93", "0.992"),
    "loops": ("0.88", "0.984"),
}

# Estimator: (r, slope, RMSD)
FIGURE_5 = {
    "boltzmann": ("0.66", "0.23", "7.9"),
    "grand-boltzmann": ("0.89", "1.02", "7.9"),
    "grand-neighbors": ("0.97", "0.98", "9.0"),
}

# The values in Section 5. UNOBSERVED_PAIR_COUNTS is keyed by N_seq.
UNOBSERVED_PAIR_COUNTS = {1: "162", 10: "101", 100: "9"}
ONE_FOLD_METRICS = {"rmsd": "13.3"}
TEN_FOLD_METRICS = {"rmsd": "13.1", "r": "0.90"}
FOUR_LENGTH_METRICS = {"rmsd": "16.2", "r": "0.86"}
THREE_TEMPERATURE_METRICS = {"rmsd": "7.3", "r": "0.95", "T_eff": "24.7"}
