import json

import pytest

from domainbed_sharp.store import migrate
from domainbed_sharp.store.folder import RunFolder

VIT, CLIP = {"backbone": "timm:vit_small_patch16_224"}, {"backbone": "timm:vit_base_patch32_clip_224.openai"}


@pytest.mark.parametrize(
    ("revision", "dataset", "algorithm", "hparams", "lacks"),
    [
        (1, "RotatedMNIST", "ASAM+SWAD", {"backbone": "mlp", "class_balanced": True}, []),
        (1, "PACS", "ERM", {"backbone": "timm:resnet18.a1_in1k"}, []),
        (1, "Folders", "ERM", {"backbone": "timm:resnet18.a3_in1k"}, ["reader", "inputs"]),
        (1, "PACS", "SWAD", {}, ["validation", "bn_batches"]),
        (1, "PACS", "SWAD", {"data_augmentation": False, "freeze_bn": True}, []),
        (1, "PACS", "SWA", {"grid_search": {"class_balanced": [True]}, "average_bn_batches": 9}, ["batch_norm"]),
        (1, "PACS", "MIRO+ASAM", VIT, ["inputs", "asam", "miro_stem"]),
        (2, "Folders", "MIRO+ASAM", CLIP, ["quick_gelu", "miro_stem"]),
        (3, "Folders", "MIRO+ASAM", CLIP, []),
        (3, "PACS", "ERM", {"frozen_features": "timm:resnet50_clip_gap.openai"}, ["activation"]),
        (3, "PACS", "ERM", {"backbone": "timm:hf-hub:timm/vit_base_patch32_clip_224.metaclip_400m"}, ["activation"]),
        (3, "PACS", "ERM", {"backbone": "timm:vit_base_patch32_clip_224.metaclip_400m"}, []),
        (3, "PACS", "WiSE", {"backbone": "timm:tiny_vit_5m_224", "tune": "lora:2", "freeze_bn": True}, ["lora"]),
        (3, "PACS", "BMA", {"backbone": "clip:ViT-B-32", "tune": "lora:2"}, ["trained_weights"]),
    ],
)
def test_an_old_run_lacks_the_later_corrections_that_touch_it(tmp_path, revision, dataset, algorithm, hparams, lacks):
    job = {"dataset": dataset, "algorithm": algorithm, "hparams": json.dumps(hparams), "steps": 100}
    (folder := RunFolder(tmp_path)).describe(job=job, execution={"revision": revision, "data_path": 0})
    assert list(folder.read_description().execution.uncorrected) == lacks


@pytest.mark.parametrize(
    ("hparams", "more", "fixed"),
    [({"head": "fixed_text"}, {}, True), ({"head": "text"}, {}, False), ({}, {"untrained": True}, True)],
)
def test_an_old_run_says_whether_its_head_trained_and_has_no_measure_called_sharpness(tmp_path, hparams, more, fixed):
    job = {"dataset": "PACS", "algorithm": "ERM", "hparams": json.dumps(hparams)}
    declared = {name: {"title": "Sharpness", "role": "main"} for name in ("relative_flatness", "kappa_clean")}
    (folder := RunFolder(tmp_path)).describe(job=job, quantities=declared, **more)
    found = folder.read_description()
    assert found.fixed_head == fixed
    assert [(each.title, each.role, each.of_head) for each in found.quantities.values()] == [
        ("Relative flatness", "further", True),
        ("Head's κ", "further", True),
    ]


@pytest.mark.parametrize(
    ("classes", "worst_group", "lacks"),
    [(["cat", "dog"], None, []), (["1", "2"], 0.5, ["holdout"]), (["10", "9"], None, ["class_order"])],
)
def test_an_old_manifest_run_is_known_by_its_groups_and_its_classes(tmp_path, classes, worst_group, lacks):
    folder = RunFolder(tmp_path)
    folder.describe(job={"dataset": "Manifest", "algorithm": "ERM"}, execution={"revision": 3}, classes=classes)
    places = [(0, "in"), (0, "out"), (1, "in")]
    rows = [{"env": env, "split": split, "worst_group_accuracy": worst_group} for env, split in places]
    folder.append(tmp_path / "sharpness.jsonl", rows)
    found = folder.read_description()
    assert list(found.execution.uncorrected) == lacks and found.protocol.no_out_split == (1,)


def test_an_old_measure_in_loras_factors_is_not_taken_for_one_in_the_weights(tmp_path):
    def patterns(tune, *others):
        declared = {"hessian_trace": {"settings": {"measure_params": []}}} | {name: {} for name in others}
        args = {"dataset": "PACS", "algorithm": "ERM", "hparams": json.dumps({"tune": tune})}
        found = migrate.description({"quantities": declared}, args, tmp_path)
        return found["quantities"]["hessian_trace"]["settings"]["measure_params"]

    assert (patterns("lora:2"), patterns("last:1"), patterns("lora:2", "adaptive_trace")) == (["*.lora_?"], [], [])


def test_an_old_adaptive_measure_of_a_text_head_is_kept_apart_from_todays(tmp_path):
    def differs(head, name):
        args = {"dataset": "PACS", "algorithm": "ERM", "hparams": json.dumps({"head": head})}
        found = migrate.description({"quantities": {name: {"settings": {"measure_params": []}}}}, args, tmp_path)
        return bool(found["quantities"][name]["settings"]["measure_params"])

    assert differs("text", "adaptive_worst") and differs("text", "normalised_average")
    assert not differs("text", "hessian_trace") and not differs("fixed_text", "adaptive_worst")
