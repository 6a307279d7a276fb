"""`python runtime.py NETWORK.xml|NETWORK.onnx SPLIT.csv` does the job with a stock runtime.

That is OpenVINO or ONNX Runtime, on a file from `export.py`, and then a logistic regression.
Each core runs one image at a time, which is the fastest way for both.
"""

# mypy: allow-untyped-calls, disable-error-code="import-not-found"

import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SIDE = 224


def read_image(path: str) -> np.ndarray:
    image = np.asarray(cv2.imread(path, cv2.IMREAD_COLOR_RGB))
    return cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)[None]


def embed_with_openvino(network: str, paths: list[str]) -> list[np.ndarray]:
    """It takes bfloat16 where the processor has it. Images are decoded while requests run."""
    import openvino

    compiled = openvino.Core().compile_model(network, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    vectors: dict[str, np.ndarray] = {}

    def store_embedding(request: Any, path: str) -> None:
        vectors[path] = request.get_output_tensor().data[0].copy()

    # With twice the requests that run at once, no core waits for an image.
    requests = 2 * compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    queue = openvino.AsyncInferQueue(compiled, requests)
    queue.set_callback(store_embedding)
    for path in paths:
        queue.start_async(read_image(path), path)
    queue.wait_all()
    return [vectors[path] for path in paths]


def embed_with_onnx_runtime(network: str, paths: list[str]) -> list[np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(network, options)
    with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
        return list(
            pool.map(lambda path: session.run(None, {"pixels": read_image(path)})[0][0], paths)
        )


def main(network: str, split: str) -> None:
    with open(split, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    train = {row["path"]: row["label"] for row in rows if row["split"] == "train"}
    test = [row["path"] for row in rows if row["split"] == "test"]
    embed = embed_with_openvino if network.endswith(".xml") else embed_with_onnx_runtime
    X_train, X_test = np.split(np.array(embed(network, [*train, *test])), [len(train)])
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    predicted = zip(
        test, classifier.fit(X_train, list(train.values())).predict(X_test), strict=True
    )
    csv.writer(sys.stdout).writerows([("path", "label"), *predicted])


if __name__ == "__main__":
    main(*sys.argv[1:])
