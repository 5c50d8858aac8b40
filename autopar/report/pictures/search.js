// Filters the trees beside a search box. Every output of a notebook carries this script, so it listens only once.
if (!window.autoparSearch) {
  window.autoparSearch = (event) => {
    if (!event.target.matches(".autopar input[type=search]")) return;
    const words = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const tree of event.target.parentElement.querySelectorAll(".tree")) {
      for (const leaf of tree.querySelectorAll(".leaf")) {
        const facts = leaf.dataset.facts.toLowerCase();
        const rest = words.filter((word) => !facts.includes(word));
        const paths = leaf.dataset.paths.toLowerCase().split("\n");
        leaf.hidden = !paths.some((path) => rest.every((word) => path.includes(word)));
      }
      for (const branch of tree.querySelectorAll(".branch")) {
        branch.hidden = !branch.querySelector(".leaf:not([hidden])");
        if (words.length) branch.open = true;
      }
      tree.querySelector(".nothing").hidden = Boolean(tree.querySelector(".leaf:not([hidden])"));
    }
  };
  document.addEventListener("input", window.autoparSearch);
}
