"""The values that the paper reports, keyed by the names of our copies of its graphs."""

MODELS = ("rsm-plain", "rsm-iid", "wvrn", "svm-g", "rpt")  # the columns of Tables I and II

ACCURACY = {
    "polbooks": (89.25, 71.16, 74.41, 69.89, 70.97),
    "gene": (85.27, 64.88, 72.41, 61.85, 60.24),
    "ENZYMES349": (77.81, 67.93, 62.50, 55.36, 66.07),
}
LABEL_CONSISTENCY = {"polbooks": 66.6, "gene": 79.7, "ENZYMES349": 50.0}

F1 = {
    "DD645": (0.769, 0.701, 0.607, 0.634, 0.680),
    "DD411": (0.712, 0.695, 0.605, 0.239, 0.615),
    "DD5": (0.561, 0.510, 0.303, 0.426, 0.465),
    "DD244": (0.742, 0.708, 0.558, 0.175, 0.646),
    "DD159": (0.734, 0.702, 0.605, 0.280, 0.652),
    "DD185": (0.738, 0.644, 0.585, 0.262, 0.489),
}

# Known labels, and milliseconds per test node.
TIMES = {
    "terroristrel_colleague": (90, 0.18),
    "polbooks": (12, 0.12),
    "cora": (272, 0.97),
    "DD6": (417, 3.10),
    "political_retweet": (1848, 0.15),
}

# A row per feature-wise norm, and in it a column per node-wise norm, in the same order.
F1_BY_NORM = {
    "none": (0.102, 0.754, 0.688, 0.684),
    "l1": (0.526, 0.871, 0.848, 0.841),
    "l2": (0.747, 0.846, 0.845, 0.853),
    "min-max": (0.859, 0.855, 0.864, 0.859),
}
