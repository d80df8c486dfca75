import { start } from "./page.js";

start();
const joining = document.getElementById("joining");
joining.addEventListener("answered", ({ detail }) => (joining.querySelector("var").textContent = detail.token));
