"""`python stock.py words|fisher SPLIT.csv` does the same job with stock libraries alone.

Images go one at a time, with the libraries' own threading. Each is decoded and described once.
"""

# mypy: allow-untyped-calls

import csv
import sys
from functools import cache

import cv2
import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import manhattan_distances
from sklearn.svm import SVC, LinearSVC

STEP = 8
SAMPLE = 100_000  # descriptors from which the words or the mixture are learnt
SIFT = cv2.SIFT.create()

Patches = tuple[np.ndarray, np.ndarray]  # descriptors, and positions from -½ to ½


@cache
def build_keypoint_grid(
    height: int, width: int, sizes: tuple[int, ...]
) -> tuple[list[cv2.KeyPoint], np.ndarray]:
    """Upright patches. OpenCV's descriptor covers six times a keypoint's size."""
    keypoints = [
        cv2.KeyPoint(x, y, size / 6, 0)
        for size in sizes
        for y in range(size // 2, height - size // 2 + 1, STEP)
        for x in range(size // 2, width - size // 2 + 1, STEP)
    ]
    positions = np.array([point.pt for point in keypoints]) / (width, height) - 0.5
    return keypoints, positions.astype(np.float32)


def extract_dense_sift(path: str, sizes: tuple[int, ...]) -> Patches:
    grey = np.asarray(cv2.imread(path, cv2.IMREAD_GRAYSCALE))
    keypoints, positions = build_keypoint_grid(*grey.shape, sizes)
    return SIFT.compute(grey, keypoints)[1].astype(np.uint8), positions  # they are whole numbers


def sample_patches(images: list[Patches]) -> Patches:
    rng, count = np.random.default_rng(0), SAMPLE // len(images)
    descriptors, positions = [], []
    for image in images:
        rows = rng.permutation(len(image[0]))[:count]
        descriptors.append(image[0][rows])
        positions.append(image[1][rows])
    return np.concatenate(descriptors), np.concatenate(positions)


def classify_by_visual_words(train: list[str], labels: list[str], test: list[str]) -> np.ndarray:
    """Dense SIFT, 400 words, and an SVM with the intersection kernel."""
    sizes, count = (16,), 400
    images = [extract_dense_sift(path, sizes) for path in train]
    words = MiniBatchKMeans(count, random_state=0).fit(sample_patches(images)[0].astype(np.float32))

    def compute_histogram(image: Patches) -> np.ndarray:
        nearest = words.predict(image[0].astype(np.float32))
        return np.bincount(nearest, minlength=count) / len(nearest)

    X_train = np.array([compute_histogram(image) for image in images])
    X_test = np.array([compute_histogram(extract_dense_sift(path, sizes)) for path in test])
    # Between histograms that sum to 1, Σ min(h, h′) = 1 − ½ Σ |h − h′|.
    svm = SVC(C=10, kernel="precomputed").fit(1 - manhattan_distances(X_train) / 2, labels)
    return np.asarray(svm.predict(1 - manhattan_distances(X_test, X_train) / 2))


def classify_by_fisher_vectors(train: list[str], labels: list[str], test: list[str]) -> np.ndarray:
    """RootSIFT at three sizes, PCA to 64 and position, 64 Gaussians, and a linear SVM."""
    from skimage.feature import fisher_vector, learn_gmm

    def normalise_root_sift(descriptors: np.ndarray) -> np.ndarray:
        totals = descriptors.sum(1, np.float32, keepdims=True)
        return np.asarray(np.sqrt(descriptors / np.maximum(totals, 1)))

    sizes = (12, 20, 32)
    images = [extract_dense_sift(path, sizes) for path in train]
    sampled = sample_patches(images)
    pca = PCA(64, random_state=0).fit(normalise_root_sift(sampled[0]))

    def project_patches(patches: Patches) -> np.ndarray:
        return np.hstack([pca.transform(normalise_root_sift(patches[0])), patches[1]])

    options = {"covariance_type": "diag", "reg_covar": 1e-4, "random_state": 0}
    gmm = learn_gmm(project_patches(sampled), n_modes=64, gm_args=options)
    X_train = [fisher_vector(project_patches(image), gmm, improved=True) for image in images]
    X_test = [
        fisher_vector(project_patches(extract_dense_sift(path, sizes)), gmm, improved=True)
        for path in test
    ]
    return np.asarray(LinearSVC(C=10, random_state=0).fit(X_train, labels).predict(X_test))


def main(method: str, split: str) -> None:
    with open(split, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    train = {row["path"]: row["label"] for row in rows if row["split"] == "train"}
    test = [row["path"] for row in rows if row["split"] == "test"]
    pipeline = {"words": classify_by_visual_words, "fisher": classify_by_fisher_vectors}[method]
    predicted = zip(test, pipeline(list(train), list(train.values()), test), strict=True)
    csv.writer(sys.stdout).writerows([("path", "label"), *predicted])


if __name__ == "__main__":
    main(*sys.argv[1:])
