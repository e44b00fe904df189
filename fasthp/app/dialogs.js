// Opening a file, and exporting a run.
"use strict";

for (const dialog of document.querySelectorAll("dialog")) dialog.querySelector(".close").onclick = () => dialog.close();

function tell(target, text, wrong = false, ...more) {
  target.replaceChildren(text, ...more);
  target.classList.toggle("wrong", wrong);
}

// Let the user pick a file. `choose(name)` returns the choice to open; without `demo`, the demo sky is not offered.
function pickFile(title, choose, demo) {
  const status = $("#files-status");
  const open = async (name) => {
    tell(status, "Opening…");
    const { error } = await ask("open", choose(name));
    if (error) return tell(status, error, true);
    complain("");
    $("#files").close();
  };
  const entry = (text, about, onclick) =>
    element("li", {}, element("button", { onclick }, element("span", {}, text), element("span", { className: "aside" }, about)));
  const list = async (name) => {
    const { reply, error } = await ask("browse", { name });
    if (error) return tell(status, error, true);
    tell(status, reply.more ? "There are more files than are listed here: type a name." : "");
    const first = reply.parent !== null ? [entry("..", "up", () => list(reply.parent))] : demo ? [entry("Demo sky", "simulated", () => open(null))] : [];
    const others = reply.entries.map(({ name, folder, about }) => entry(name, about, () => (folder ? list : open)(name)));
    $("#entries").replaceChildren(...first, ...others);
    $("#entries button")?.focus();
  };
  $("#typed").onsubmit = (event) => {
    event.preventDefault();
    open($("#typed").elements.name.value);
  };
  $("#files-title").textContent = title;
  $("#files").showModal();
  list("");
}

$("#browse").onclick = () => pickFile("Open", (file) => ({ file }), true);

function offerSaving(form, kind, name, run) {
  const output = form.querySelector("output");
  const save = async (name, replace) => {
    tell(output, "Saving…");
    const { reply, error, exists } = await ask("export", { kind, name, run, precision: form.elements.precision?.value ?? "", replace });
    if (exists) return tell(output, `${error}.`, true, element("button", { type: "button", onclick: () => save(name, true) }, "Replace it"));
    if (error) return tell(output, error, true);
    const rmse = reply.rmse === null ? "" : `, RMSE ${formatNumber(reply.rmse)} ${state.map.error_unit}`.trimEnd();
    const href = address("/saved", { name });
    const link = kind === "report" ? element("a", { href, target: "_blank" }, "Open it") : element("a", { href, download: name.split("/").pop() }, "Download it");
    tell(output, `Saved ${name}: ${formatSize(reply.bytes)}${rmse}.`, false, link);
  };
  tell(output, "");
  form.elements.name.value = name;
  form.onsubmit = (event) => {
    event.preventDefault();
    save(form.elements.name.value, false);
  };
}

$("#export").onclick = () => {
  const { map, shown } = state, run = shown?.status === "finished" ? shown : null;
  const stem = (run?.file_name ?? map.name).split("/").pop().split(".")[0];
  $("#exports-title").textContent = run ? `Export run ${run.number}` : "Export";
  $("#save-result").hidden = !run || (run.kind === "file" && !run.is_model);
  $("#save-report").hidden = $("#repeat").hidden = !run?.command;
  $("#save-demo").hidden = map.choice.file !== null;
  if (run) {
    offerSaving($("#save-result"), "result", run.file_name, run.number);
    offerSaving($("#save-report"), "report", `${stem}.html`, run.number);
    offerSaving($("#save-demo"), "demo", map.name, null);
    const precision = fillSelect($("#save-result").elements.precision, run.precisions.map((name) => [name, name]), run.precisions[0]);
    precision.parentNode.hidden = !run.is_model;
    $("#stopped").hidden = !run.stopped;
    for (const name of ["command", "python"]) $(`#${name}`).textContent = run[name];
  }
  $("#picture").onclick = async () => {
    const where = [look.labels?.time, ...(look.labels?.axes ?? [])].filter(Boolean);
    const href = URL.createObjectURL(await viewer.picture([map.name, map.variables[look.wanted.variable].name, ...where].join(", ")));
    element("a", { href, download: `${stem}.png` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  };
  $("#exports").showModal();
};

for (const button of document.querySelectorAll(".code button")) {
  button.onclick = async () => {
    getSelection().selectAllChildren(button.previousSibling);
    button.textContent = await navigator.clipboard.writeText(button.previousSibling.textContent).then(() => "Copied", () => "Selected");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
