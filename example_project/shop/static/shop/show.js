// Draws what the server last said. Only the countdown runs by itself.

import { follow } from "./follow.js";
import { send } from "./send.js";

const WIRE_LINES = 30;
const byId = (id) => document.getElementById(id);
const buttons = new Map([...byId("seats").children].map((button) => [button.value, button]));

let state = { seats: {}, seconds_left: 0, orders: [] };
let heardAt = 0;
// The seat that the buyer has now, or had last.
let mine = null;
// The last request: {operation, seat}, and {ok, body} too once it is answered.
let request = null;
// The orders whose tickets are on the page, as JSON.
let ticketsDrawn = "";

const statusOf = (seat) => state.seats[seat]?.status;
const isWaiting = () => request !== null && !request.body;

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

// A checkout's reply can come before the stream has its order, or while the stream is down.
function unlistedOrder() {
  const id = request?.operation === "checkout" && request.body?.result;
  return id > (state.orders[0]?.id ?? 0) ? id : null;
}

function story() {
  if (unlistedOrder()) return `Order ${unlistedOrder()} for seat ${request.seat} is placed.`;
  if (!mine) return "Pick a free seat.";
  const order = state.orders.find((order) => order.seat === mine);
  const declined = order?.status === "unpaid" ? "Your last card was declined. " : "";
  switch (statusOf(mine)) {
    case "held":
      return `${declined}Seat ${mine} is held for you.`;
    case "paying":
      return order?.status === "unknown" ? "We are checking your payment." : "Charging your card…";
    case "sold":
      return `Seat ${mine} is yours. Your receipt is in the terminal.`;
    default:
      return `${declined}Your hold on ${mine} ${declined ? "is over" : "ran out"}. Pick a seat again.`;
  }
}

function remark() {
  if (isWaiting()) return "Waiting for the shop's reply…";
  if (!request || request.ok) return "";
  // A refusal is shown only while its cause lasts.
  const { code, detail } = request.body;
  if (code === "seat_taken" && statusOf(request.seat) !== "taken") return "";
  if (code === "still_paying" && statusOf(mine) !== "paying") return "";
  return detail;
}

function say(id, text) {
  // Setting the same text again would have a screen reader repeat it.
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function ticket({ id, seat, ticket }) {
  if (ticket === "rendering") return item(ticket, `Drawing your ticket for seat ${seat}…`);
  if (ticket === "delayed") return item(ticket, `Seat ${seat} is yours, but its ticket is delayed.`);
  const [line, url] = [item(ticket, ""), `/orders/${id}/ticket.svg`];
  const link = Object.assign(document.createElement("a"), { href: url });
  link.append(Object.assign(new Image(900, 320), { src: url, alt: `Ticket for seat ${seat}` }));
  line.append(link);
  return line;
}

function drawTickets() {
  const orders = state.orders.filter((order) => order.ticket);
  // Each new <img> would be downloaded again.
  if (JSON.stringify(orders) === ticketsDrawn) return;
  ticketsDrawn = JSON.stringify(orders);
  byId("tickets").replaceChildren(...orders.map(ticket));
  byId("wallet").hidden = orders.length === 0;
}

function draw() {
  for (const [name, { status }] of Object.entries(state.seats)) {
    const button = buttons.get(name);
    button.dataset.status = status;
    button.ariaLabel = `${name}, ${status}`;
    button.disabled = status === "taken";
  }
  say("notice", story());
  say("remark", remark());
  say("paying-for", mine);
  byId("checkout").hidden = statusOf(mine) !== "held" || unlistedOrder() !== null;
  byId("pay").disabled = isWaiting();
  byId("orders").replaceChildren(
    ...state.orders.map(({ id, seat, status }) => item(status, `Order ${id}, seat ${seat}: ${status}`)),
  );
  drawTickets();
  countDown();
}

// At zero it only stops. The server says when a hold has ended, since it may have been paid for.
function countDown() {
  const left = Math.max(0, state.seconds_left - (Date.now() - heardAt) / 1000);
  const whole = Math.ceil(left);
  byId("hold").value = left;
  say("countdown", `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`);
}

async function act(operation, args, dropReply = false) {
  if (isWaiting()) return;
  request = { operation, seat: args.seat };
  draw();
  const csrfToken = byId("checkout").elements.csrfmiddlewaretoken.value;
  Object.assign(request, await send(operation, args, { csrfToken, tell, dropReply }));
  draw();
}

for (const [seat, button] of buttons) {
  button.addEventListener("click", () => statusOf(seat) === "free" && act("hold", { seat }));
}

byId("checkout").addEventListener("submit", (event) => {
  event.preventDefault();
  act("checkout", { seat: mine, card: byId("card").value }, byId("drop").checked);
});

follow("seats", {
  onResult(result) {
    [state, heardAt] = [result, Date.now()];
    const current = [...buttons.keys()].find((seat) => ["held", "paying"].includes(statusOf(seat)));
    mine = current ?? mine ?? state.orders[0]?.seat;
    byId("offline").hidden = true;
    draw();
  },
  async onLost() {
    byId("offline").hidden = false;
    // An EventSource does not say why it failed. After a logout, this page leads to the login form.
    const page = await fetch("", { method: "HEAD", signal: AbortSignal.timeout(4000) }).catch(() => null);
    if (page?.redirected) location.reload();
  },
});
setInterval(countDown, 100);
