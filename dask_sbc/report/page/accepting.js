// Ticking false alarms, and the commands that accept them. `row.accept` has the results and the reference, quoted for a shell.
const ticked = new Map();

function tickBox(row, event) {
  if (!row.accept) return null;
  const key = `${row.accept[0]} ${event.id}`;
  const onchange = () => (box.checked ? ticked.set(key, { row, event }) : ticked.delete(key), showCommands());
  const box = html("input", { type: "checkbox", onchange });
  box.checked = ticked.has(key);
  return html("label", { class: "tick" }, box, event.accepted ? " Undo its acceptance" : " False alarm");
}

function showCommands() {
  const groups = new Map();
  for (const { row, event } of ticked.values()) {
    const [results, reference] = row.accept, ending = `--reference ${reference}${event.accepted ? " --undo" : ""}`;
    const key = JSON.stringify([results, ending]);
    if (!groups.has(key)) groups.set(key, { results, ending, ids: [] });
    groups.get(key).ids.push(event.id);
  }
  const commands = [...groups.values()].map(({ results, ending, ids }) => `dask-sbc accept ${results} ${ids.join(" ")} ${ending}`);
  const text = html("textarea", { readonly: "", rows: 2, "aria-label": "Command" }, commands.join("\n"));
  // Unlike navigator.clipboard, this also works on a page that is served over plain HTTP.
  const copy = (click) => (text.select(), (click.target.textContent = document.execCommand("copy") ? "Copied" : "Selected"));
  const clear = () => {
    ticked.clear();
    for (const box of document.querySelectorAll(".tick input")) box.checked = false;
    showCommands();
  };
  byId("commands").hidden = !ticked.size;
  byId("commands").replaceChildren(
    html("span", {}, `${whole(ticked.size)} ticked. Nothing changes until you run this:`),
    html("button", { onclick: copy }, "Copy"),
    html("button", { onclick: clear }, "Clear"),
    text,
  );
}
