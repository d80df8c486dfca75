// Shows times in the reader's own zone.

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const timeOnly = new Intl.DateTimeFormat(undefined, clock);
const withDay = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...clock });
const toTheMinute = new Intl.DateTimeFormat(undefined, { ...clock, second: undefined });
const dayAndMinute = new Intl.DateTimeFormat(undefined, { weekday: "short", ...clock, second: undefined });

export const timeOfDay = (date) => timeOnly.format(date);

export function localise(root) {
  const today = new Date().toDateString();
  for (const element of root.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    element.textContent = (date.toDateString() === today ? timeOnly : withDay).format(date);
    element.title = date.toString();
  }
  for (const tick of root.querySelectorAll("text[data-at]")) {
    const { at, step } = tick.dataset;
    tick.textContent = (step < 60 ? timeOnly : step < 21_600 ? toTheMinute : dayAndMinute).format(1000 * at);
  }
}
