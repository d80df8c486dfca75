// A button with `data-post` posts to that route of the API. The outcome arrives over the socket like any change.

const SHOWN_MS = 10_000;

// Why it failed, or nothing.
async function post(url) {
  const headers = { "X-CSRFToken": document.querySelector("[name=csrfmiddlewaretoken]").value };
  const response = await fetch(url, { method: "POST", headers }).catch(() => null);
  if (!response) return "the control plane did not answer";
  if (response.ok) return "";
  return (await response.json().catch(() => null))?.detail ?? `the control plane answered ${response.status}`;
}

export function enableButtons() {
  const banner = document.getElementById("refusal");
  let timer;
  document.addEventListener("click", async (event) => {
    const wish = event.target.closest("[data-post]")?.dataset;
    if (!wish || (wish.confirm && !confirm(wish.confirm))) return;
    const why = await post(wish.post);
    banner.textContent = `That did not work: ${why}.`;
    banner.hidden = !why;
    clearTimeout(timer);
    timer = setTimeout(() => (banner.hidden = true), SHOWN_MS);
  });
}
