"use strict";

const slider = document.getElementById("threshold");

function applyScoreThreshold() {
  const scoreThreshold = slider.valueAsNumber;
  document.querySelector("output[for=threshold]").textContent = scoreThreshold.toFixed(2);
  for (const panel of document.querySelectorAll(".panel")) {
    let visibleCount = 0;
    for (const box of panel.querySelectorAll(".box")) {
      box.hidden = Number(box.dataset.score) < scoreThreshold;
      visibleCount += !box.hidden;
    }
    panel.querySelector(".count").textContent = visibleCount === 1 ? "1 box" : `${visibleCount} boxes`;
  }
}

if (slider) {
  slider.addEventListener("input", applyScoreThreshold);
  applyScoreThreshold();
}
