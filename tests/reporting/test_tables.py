import pytest

from daod.reporting.tables import plot_metrics


@pytest.mark.filterwarnings("error:Glyph")
def test_plot_metrics_has_glyphs_for_non_ascii_class_names(tmp_path):
    metrics = {"run": {"грузовик": 50.0, "赤血球": 60.0, "कमल": 70.0}}
    plot_metrics("AP50", metrics, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 0
