// Signs the user in, and shows the view that the URL's fragment names.

import { createSignalFactory, requestJson } from "./api.js";
import { $, setChildren } from "./dom.js";
import { initExplorer } from "./explorer.js";
import { showJob } from "./job_detail.js";
import { showJobs } from "./job_list.js";
import * as session from "./session.js";

function showView(id) {
  for (const view of document.querySelectorAll("main")) view.hidden = view.id !== id;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${id}` ? "page" : null;
  }
}

function signIn(notice) {
  showView("sign-in");
  const errorElement = $("#sign-in .error");
  setChildren(errorElement, notice);
  $("#token").focus();
  return new Promise((resolve) => {
    $("#sign-in form").onsubmit = async (event) => {
      event.preventDefault();
      const token = $("#token").value.trim();
      try {
        if (!/^[!-~]+$/.test(token)) throw new Error("That is not a token; copy it again.");
        const user = await requestJson("me", { token });
        session.storeToken(token);
        event.target.reset();
        resolve(user);
      } catch (error) {
        setChildren(errorElement, error.message);
      }
    };
  });
}

const user = await (session.getToken()
  ? requestJson("me").catch((error) => signIn(error.message))
  : signIn(session.takeNotice()));
const [refreshExplorer, nextRouteSignal] = [initExplorer(user), createSignalFactory()];

function renderRoute() {
  const [view, jobId] = location.hash.slice(1).split("/");
  const signal = nextRouteSignal();
  showView(view === "jobs" ? "jobs" : "explore");
  if (view !== "jobs") refreshExplorer();
  else if (jobId) showJob($("#jobs"), user, encodeURIComponent(jobId), signal);
  else showJobs($("#jobs"), user, signal);
}

setChildren($("#user-name"), user.name);
$("#nav").hidden = false;
$("#sign-out").onclick = session.signOut;
addEventListener("hashchange", renderRoute);
renderRoute();
