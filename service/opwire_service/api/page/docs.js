"use strict";

// A proxy may serve the page under a path of its own. A shell must not expand any of it.
const address = new URL(".", location).href.replace(/\/$/, "").replaceAll("$", "%24");

for (const block of document.querySelectorAll(".copy")) {
  const code = block.querySelector("pre");
  code.textContent = code.textContent.replace(/\$OPWIRE_URL|http:\/\/127\.0\.0\.1:8470/, address);
  const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(code);
    // `navigator.clipboard` is not there over plain HTTP.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  block.append(button);
}

document.getElementById("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.trim().toLowerCase();
  for (const row of document.querySelectorAll("#listed dl > div")) {
    row.hidden = !row.textContent.toLowerCase().includes(wanted);
  }
});
