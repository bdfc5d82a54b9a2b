// The data's text enters the page only through `element`, as text nodes. Nothing here parses HTML.

const PAGE = 48, MOST = 1000, CELLS_ON_A_CARD = 2, ICON_SIDE = 96;
const $ = (id) => document.getElementById(id);
const uploads = []; // a history entry holds a place in this list
let about, asking;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// An id of 64 bits would be rounded as a number.
const keepingDigits = (key, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

async function ask(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is samestep serve still running?");
  });
  const body = await response.text().then((text) => JSON.parse(text, keepingDigits)).catch(() => null);
  if (!response.ok || !body) throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  return body;
}

// Rows

function textsOf(value) {
  if (value === null || value === undefined || value === "") return [];
  if (Array.isArray(value) && value.every((each) => typeof each === "string")) return value;
  return [typeof value === "object" ? JSON.stringify(value) : String(value)];
}

const nameOf = (item) => (textsOf(item.row[about.image_column])[0] ?? "").split(/[\\/]/).pop();
const captionOf = (item) => textsOf(item.row[about.text_column])[0];

function picture(source, description) {
  const frame = element("div", { className: "picture" });
  const image = element("img", { alt: description, loading: "lazy", src: source });
  image.onload = () => {
    const { naturalWidth: width, naturalHeight: height } = image;
    frame.classList.toggle("icon", Math.max(width, height) <= ICON_SIDE);
    frame.classList.toggle("tall", height > 1.6 * width || width > 2.5 * height);
  };
  image.onerror = () => frame.replaceChildren("No preview");
  frame.append(image);
  return frame;
}

function card(item) {
  const caption = captionOf(item), name = nameOf(item);
  const cells = Object.entries(item.row)
    .filter(([column, value]) => ![about.text_column, about.image_column].includes(column) && textsOf(value).length)
    .slice(0, CELLS_ON_A_CARD)
    .map(([column, value]) =>
      element("p", { className: "cell" }, element("span", {}, column), element("bdi", {}, textsOf(value).join(", "))));
  const score = "score" in item && element("span", { className: "score", title: "Cosine similarity" }, item.score.toFixed(3));
  return element("li", {},
    element("a", { className: "card", href: `?like=${item.id}`, title: "Find similar ones, and see all columns" },
      item.image && picture(`${item.image}&size=${devicePixelRatio > 1 ? 640 : 384}`, caption ?? name),
      element("div", { className: "words" },
        caption && element("p", { className: "caption", dir: "auto" }, caption),
        ...cells,
        element("div", { className: "foot" }, element("p", { className: "name" }, name), score))));
}

function subjectOf(item) {
  const rows = [item.row, ...item.other_rows];
  const columns = Object.keys(item.row).flatMap((column) => {
    const values = [...new Set(rows.flatMap((row) => textsOf(row[column])))];
    const lines = values.map((value) => element("p", { dir: "auto" }, value));
    return [element("dt", {}, column), element("dd", {}, ...lines)];
  });
  const count = item.row_count > rows.length ? `${rows.length} of ${item.row_count} rows` : `${rows.length} rows`;
  return [
    item.image && picture(`${item.image}&size=900`, captionOf(item) ?? nameOf(item)),
    element("div", { className: "facts" },
      element("small", {}, rows.length > 1 ? `Selected · ${count}` : "Selected"),
      element("h2", { dir: "auto" }, (captionOf(item) ?? nameOf(item)).slice(0, 200)),
      element("dl", { tabIndex: 0 }, ...columns)),
  ];
}

function subjectOfUpload({ file, url }) {
  const words = [element("small", {}, "Your image"), element("h2", { dir: "auto" }, file.name)];
  return [picture(url, file.name), element("div", { className: "facts" }, ...words)];
}

// Views. The address says which one is shown, so links, reloading and the back button work.

function currentView() {
  const address = new URLSearchParams(location.search), upload = uploads[history.state?.upload];
  const text = address.get("q")?.trim() ?? "", like = address.get("like");
  if (upload) {
    const options = { method: "POST", body: upload.file };
    return { route: "search?", options, title: "Similar to your image", subject: () => subjectOfUpload(upload) };
  }
  if (like) {
    const route = `search?like=${encodeURIComponent(like)}&`;
    return { route, title: `Similar ${about.noun}`, subject: (answer) => subjectOf(answer.query) };
  }
  if (text) return { route: `search?q=${encodeURIComponent(text)}&`, title: `Results for “\u2068${text}\u2069”`, text };
  return { route: "items?", title: "Browse", isStart: true };
}

async function show(top = PAGE) {
  const view = currentView(), began = performance.now(), isMore = top > PAGE;
  asking?.abort();
  const { signal } = (asking = new AbortController());
  if (!isMore) $("text").value = view.text ?? "";
  $("results").ariaBusy = !isMore;
  try {
    const answer = await ask(`${view.route}top=${top}`, { ...view.options, signal });
    if (signal.aborted) return;
    const { results } = answer, time = Math.round(performance.now() - began);
    const shown = new Set(isMore ? [...$("results").querySelectorAll("a")].map((link) => link.search) : []);
    const cards = results.filter((item) => !shown.has(`?like=${item.id}`)).map(card);
    $("results")[isMore ? "append" : "replaceChildren"](...cards);
    $("subject").replaceChildren(...(view.subject?.(answer).filter(Boolean) ?? []));
    $("title").textContent = view.title;
    const count = `${results.length} of ${about.items.toLocaleString("en")}`;
    $("status").textContent = view.isStart ? `${count} · choose one to see similar ones` : `${count} · ${time} ms`;
    $("subject").hidden = !view.subject;
    $("examples").hidden = !view.isStart || !about.examples.length;
    $("more").hidden = results.length < top || top >= Math.min(MOST, about.items);
    $("more").onclick = () => show(Math.min(top + PAGE, MOST));
    $("error").hidden = true;
    $("results").ariaBusy = false;
    if (!isMore) scrollTo(0, 0);
  } catch (error) {
    if (!signal.aborted) complain(error.message);
  }
}

// The earlier results go too, or they would be taken for the answer.
function complain(message) {
  $("error").textContent = message;
  $("error").hidden = false;
  $("results").ariaBusy = false;
  $("subject").hidden = $("more").hidden = true;
  for (const id of ["results", "title", "status"]) $(id).replaceChildren();
}

function go(address, state = null) {
  history.pushState(state, "", address);
  show();
}

function searchByImage(file) {
  if (!file) return complain("That is no image file. Save the image, and then drop the file here.");
  if (file.size > about.most_bytes) return complain(`${file.name} is over the limit of ${about.most_bytes / 2 ** 20} MB.`);
  go(".", { upload: uploads.push({ file, url: URL.createObjectURL(file) }) - 1 });
}

function listen() {
  $("form").onsubmit = (event) => {
    event.preventDefault();
    if (matchMedia("(pointer: coarse)").matches) $("text").blur(); // or the keyboard would cover the results
    const text = $("text").value.trim();
    go(text ? `?${new URLSearchParams({ q: text })}` : ".");
  };
  $("choose").onclick = () => $("file").click();
  $("file").onchange = () => {
    if ($("file").files.length) searchByImage($("file").files[0]);
    $("file").value = "";
  };
  addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.href);
  });
  addEventListener("popstate", () => show());
  addEventListener("paste", ({ clipboardData: { files } }) => files.length && searchByImage(files[0]));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("target").hidden = false;
  });
  addEventListener("dragleave", (event) => ($("target").hidden ||= !event.relatedTarget));
  addEventListener("drop", (event) => {
    $("target").hidden = true;
    if (event.target === $("text") && !event.dataTransfer.files.length) return;
    event.preventDefault();
    searchByImage(event.dataTransfer.files[0]);
  });
}

try {
  about = await ask("about");
  about.noun = about.has_images ? "images" : "texts";
  document.title = `${about.data} · samestep`;
  $("data").textContent = about.data;
  $("about").textContent = `${about.items.toLocaleString("en")} ${about.noun} · ${about.model}`;
  $("results").classList.toggle("texts", !about.has_images);
  const example = (text) => element("a", { href: `?${new URLSearchParams({ q: text })}`, dir: "auto" }, text);
  $("examples").append(...about.examples.map(example));
  listen();
  show();
} catch (error) {
  complain(error.message);
}
