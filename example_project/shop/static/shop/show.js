// Draws what the server last said. Only the countdown runs by itself.

import { pause, send } from "./send.js";

const POLL_MS = 1000;
const WIRE_LINES = 30;
const byId = (id) => document.getElementById(id);
const buttons = new Map([...byId("seats").children].map((button) => [button.value, button]));

let seats = new Map();
let orders = [];
let readAt = 0;
let chosen = null;
let busy = false;
// What a request has to say. It stands in for the chosen seat's story until the next click.
let remark = "";

function item(kind, text) {
  const line = Object.assign(document.createElement("li"), { textContent: text });
  line.dataset.kind = kind;
  return line;
}

function tell(kind, text) {
  const wire = byId("wire");
  wire.append(item(kind, text));
  if (wire.children.length > WIRE_LINES) wire.firstElementChild.remove();
  wire.scrollTop = wire.scrollHeight;
}

function story(seat, secondsLeft) {
  if (!seat) return "Pick a free seat.";
  const order = orders.find((order) => order.seat === seat.name);
  if (seat.status === "sold") return `Seat ${seat.name} is yours. Your receipt is in the terminal.`;
  if (seat.status === "paying") {
    return order?.status === "unknown" ? "We are checking your payment." : "Charging your card…";
  }
  if (secondsLeft <= 0) return `Your hold on ${seat.name} ran out. Pick a seat again.`;
  const declined = order?.status === "unpaid" ? "Your last card was declined. " : "";
  return `${declined}Seat ${seat.name} is held for you.`;
}

function draw() {
  for (const { name, status } of seats.values()) {
    const button = buttons.get(name);
    button.dataset.status = status;
    button.ariaLabel = `${name}, ${status}`;
    button.ariaPressed = name === chosen && !["free", "taken"].includes(status);
    button.disabled = status === "taken";
  }
  const seat = seats.get(chosen);
  const secondsLeft = (seat?.seconds_left ?? 0) - (performance.now() - readAt) / 1000;
  const notice = remark || story(seat, secondsLeft);
  // Setting the same text again would have a screen reader repeat it.
  if (byId("notice").textContent !== notice) byId("notice").textContent = notice;
  byId("checkout").hidden = secondsLeft <= 0;
  byId("pay").disabled = busy;
  byId("hold").value = secondsLeft;
  const whole = Math.max(0, Math.ceil(secondsLeft));
  byId("countdown").textContent = `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

async function refresh() {
  const askedAt = performance.now();
  try {
    const response = await fetch("seats");
    if (response.redirected) return location.reload();
    const state = await response.json();
    // An answer that a later one has overtaken would undo it.
    if (askedAt < readAt) return;
    [readAt, orders] = [askedAt, state.orders];
    seats = new Map(state.seats.map((seat) => [seat.name, seat]));
    chosen ??= state.seats.find((seat) => seat.status === "held")?.name ?? null;
    byId("orders").replaceChildren(
      ...orders.map(({ id, seat, status }) => item(status, `Order ${id}, seat ${seat}: ${status}`)),
    );
    byId("offline").hidden = true;
  } catch {
    byId("offline").hidden = false;
  }
}

async function act(operation, args, dropReply = false) {
  if (busy) return;
  [busy, remark] = [true, "Waiting for the shop's reply…"];
  draw();
  const csrfToken = byId("checkout").elements.csrfmiddlewaretoken.value;
  const answer = await send(operation, args, { csrfToken, tell, dropReply });
  await refresh();
  chosen = args.seat;
  busy = false;
  remark = answer?.ok ? "" : (answer?.body.detail ?? "No reply came. Check your orders below.");
  draw();
}

for (const [name, button] of buttons) {
  button.addEventListener("click", () => {
    if (button.dataset.status === "free") act("hold", { seat: name });
    else if (!busy) [chosen, remark] = [name, ""];
  });
}

byId("checkout").addEventListener("submit", (event) => {
  event.preventDefault();
  act("checkout", { seat: chosen, card: byId("card").value }, byId("drop").checked);
});

setInterval(draw, 100);
for (;;) {
  await refresh();
  await pause(POLL_MS);
}
