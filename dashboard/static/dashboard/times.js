// Shows times in the reader's own zone.

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const timeOnly = new Intl.DateTimeFormat(undefined, clock);
const withDay = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...clock });

export const timeOfDay = (date) => timeOnly.format(date);

export function localise(root) {
  const today = new Date().toDateString();
  for (const element of root.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    element.textContent = (date.toDateString() === today ? timeOnly : withDay).format(date);
    element.title = date.toString();
  }
}
