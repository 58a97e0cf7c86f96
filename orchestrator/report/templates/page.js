// Filters, sorts and turns the pages of each table. Only one page is ever in the document.
for (const box of document.querySelectorAll(".paged")) {
  const find = (selector) => box.querySelector(selector);
  const rows = JSON.parse(find("script").textContent);
  const headers = [...box.querySelectorAll("th")];
  const size = Number(box.dataset.pageRows);
  const isText = headers.map((header) => header.classList.contains("text"));
  const collator = new Intl.Collator(undefined, { numeric: true });

  let start = 0;
  const show = (from) => {
    const wanted = find("input").value.toLowerCase();
    const matches = (cell, column) => isText[column] && cell.toLowerCase().includes(wanted);
    const kept = rows.filter((row) => row.some(matches));
    const stop = Math.min(from + size, kept.length);
    start = from;
    find("tbody").replaceChildren();
    for (const row of kept.slice(start, stop)) {
      const line = find("tbody").insertRow();
      row.forEach((text, column) => {
        const className = isText[column] ? "text" : "";
        Object.assign(line.insertCell(), { textContent: text, className });
      });
    }
    const total = kept.length.toLocaleString("en");
    find("output").textContent = kept.length ? `${start + 1}–${stop} of ${total}` : "No match";
    find(".back").disabled = start === 0;
    find(".on").disabled = stop === kept.length;
  };

  headers.forEach((header, column) => {
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      const compare = isText[column] ? collator.compare : (a, b) => a - b;
      const blank = (row) => row[column] === "";
      rows.sort((a, b) => blank(a) - blank(b) || sign * compare(a[column], b[column]));
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      show(0);
    });
  });
  find("input").addEventListener("input", () => show(0));
  find(".back").addEventListener("click", () => show(start - size));
  find(".on").addEventListener("click", () => show(start + size));
  show(0);
}

// Shows only the cards whose data matches every list above them.
for (const box of document.querySelectorAll(".filtered")) {
  const lists = [...box.querySelectorAll("select")];
  const cards = [...box.querySelectorAll(".card")];
  const show = () => {
    for (const card of cards) {
      card.hidden = lists.some(({ name, value }) => value && card.dataset[name] !== value);
    }
    const shown = cards.filter((card) => !card.hidden).length;
    box.querySelector("output").textContent = `${shown} of ${cards.length}`;
  };
  box.addEventListener("change", show);
  show();
}
