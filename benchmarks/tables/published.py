"""The papers' figures, by (method, backbone, mode). Each tuple follows its table's columns; None was not published."""

Figures = dict[tuple[str, str, str | None], tuple[float | None, ...]]

# InvCF (Zhang et al., WWW 2023), Table 3: Recall@20 and NDCG@20. Its plain backbone is `bpr`. Softmax is from Table 6.
YAHOO: Figures = {
    ("bpr", "mf", None): (0.1063, 0.0476),
    ("softmax", "mf", None): (0.1470, 0.0688),
    ("sam_reg", "mf", None): (0.1198, 0.0548),
    ("ips", "mf", None): (0.1081, 0.0487),
    ("cause", "mf", None): (0.1252, 0.0573),
    ("macr", "mf", None): (0.1243, 0.0539),
    ("sdro", "mf", None): (0.1390, 0.0661),
    ("cd2an", "mf", None): (0.1451, 0.0690),
    ("invcf", "mf", None): (0.1566, 0.0732),
    ("bpr", "lightgcn", None): (0.1478, 0.0686),
    ("sam_reg", "lightgcn", None): (0.1498, 0.0693),
    ("ips", "lightgcn", None): (0.1331, 0.0612),
    ("cause", "lightgcn", None): (0.1490, 0.0693),
    ("macr", "lightgcn", None): (0.1499, 0.0691),
    ("sdro", "lightgcn", None): (0.1426, 0.0660),
    ("cd2an", "lightgcn", None): (0.1397, 0.0638),
    ("invcf", "lightgcn", None): (0.1515, 0.0718),
}
COAT: Figures = {
    ("bpr", "mf", None): (0.0741, 0.0361),
    ("sam_reg", "mf", None): (0.2303, 0.1869),
    ("ips", "mf", None): (0.1700, 0.1377),
    ("cause", "mf", None): (0.2004, 0.1713),
    ("macr", "mf", None): (0.0798, 0.0358),
    ("sdro", "mf", None): (0.2012, 0.1767),
    ("cd2an", "mf", None): (0.2325, 0.1885),
    ("invcf", "mf", None): (0.2672, 0.2059),
    ("bpr", "lightgcn", None): (0.2658, 0.1574),
    ("sam_reg", "lightgcn", None): (0.2659, 0.3569),
    ("ips", "lightgcn", None): (0.2474, 0.1771),
    ("cause", "lightgcn", None): (0.2479, 0.1689),
    ("macr", "lightgcn", None): (0.0939, 0.0584),
    ("sdro", "lightgcn", None): (0.2415, 0.1790),
    ("cd2an", "lightgcn", None): (0.2245, 0.1708),
    ("invcf", "lightgcn", None): (0.2686, 0.1819),
}

# Table 6, by variant: hit ratio, recall and NDCG at 20.
YAHOO_ABLATIONS: Figures = {
    ("softmax", "mf", None): (0.2224, 0.1470, 0.0688),
    ("InvCF-i", "mf", None): (0.2195, 0.1457, 0.0701),
    ("InvCF-d", "mf", None): (0.2241, 0.1464, 0.0696),
    ("invcf", "mf", None): (0.2333, 0.1566, 0.0732),
}

# Table 2: NDCG@20 for γ = 200, 10 and 2, and on validation.
TENCENT: Figures = {
    ("bpr", "mf", None): (0.0167, 0.0106, 0.0081, 0.0542),
    ("sam_reg", "mf", None): (0.0168, 0.0110, 0.0082, 0.0543),
    ("ips", "mf", None): (0.0273, 0.0189, 0.0147, 0.0329),
    ("cause", "mf", None): (0.0192, 0.0120, 0.0091, 0.0528),
    ("macr", "mf", None): (0.0173, 0.0114, 0.0089, 0.0488),
    ("sdro", "mf", None): (0.0311, 0.0196, 0.0144, 0.0810),
    ("cd2an", "mf", None): (0.0286, 0.0170, 0.0119, 0.0645),
    ("invcf", "mf", None): (0.0342, 0.0221, 0.0165, 0.0748),
}

# TIDE (Zhao et al., TKDE 2022), Tables 2, 3 and 5: recall, precision and its own NDCG at 20; preference recall and
# precision at 3; Kendall's τ with the mean rating of q, and of popularity.
CIAO: Figures = {
    ("bpr", "mf", None): (0.0107, 0.0076, 0.0086, 0.2609, 0.5564),
    ("ips", "mf", None): (0.0109, 0.0068, 0.0078, 0.2658, 0.5641),
    ("dice", "mf", None): (0.0145, 0.0103, 0.0110, 0.2591, 0.5256),
    ("pda", "mf", "pd"): (0.0177, 0.0110, 0.0118, 0.2664, 0.5744),
    ("pda", "mf", "pda"): (0.0189, 0.0144, 0.0159, 0.2368, 0.5205),
    ("tide", "mf", "full"): (0.0244, 0.0148, 0.0154, 0.2593, 0.5538, 0.0777, -0.0318),
    ("tide", "mf", "int"): (None, None, None, 0.2670, 0.5795),
    ("tide", "mf", "e"): (None, None, None, 0.2651, 0.5564),
    ("tide", "lightgcn", "full"): (0.0234, 0.0133, 0.0138),
    ("TIDE-noc", "mf", "full"): (None, None, None, 0.2494, 0.5333),
    ("TIDE-noq", "mf", "full"): (None, None, None, 0.2547, 0.5410),
}
